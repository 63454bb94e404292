"""Runs the task outside the ranks: checks the data, caches its tokens and computes the scores."""

import json
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from types import MappingProxyType

import numpy as np

from bench.cache import cache_dir, ensure
from bench.checksums import content_key
from bench.errors import BenchError
from bench.job_keys import Job, Keys
from bench.tasks.causal_lm import rows
from bench.tasks.causal_lm.examples import Encoder
from bench.tasks.protocol import Head, Split, used_data
from bench.tasks.squad import sources
from bench.tasks.text.examples import LAYOUT_VERSION, Examples, write_examples
from bench.tasks.tokenizer import load_tokenizer, tokenizer_checksums

_ENCODING_VERSION = 3
_CHECKED_AT_ONCE = 1000


class CausalLmSettings(Keys):
    chat_template: bool = True


class CausalLm(sources.ReadsSquad):
    Settings = CausalLmSettings
    workload = "bench.tasks.causal_lm.training:CausalLmWorkload"
    model_class = "AutoModelForCausalLM"
    scores = MappingProxyType({"loss": "lower", "perplexity": "lower"})

    def head(self, job: Job) -> Head:
        return Head(self.model_class, {"use_cache": False})

    def check(self, job: Job) -> None:
        """Reads the first rows, so that a file of the wrong kind is refused before any download."""
        for source, limit in used_data(job).values():
            first = islice(rows.read(source), min(limit or _CHECKED_AT_ONCE, _CHECKED_AT_ONCE))
            if source not in {*sources.OFFICIAL, *sources.SYNTHETIC} and not list(first):
                raise BenchError(f"{source} has no rows. Give a file with examples.")

    def prepare_split(self, job: Job, role: str, model_dir: Path) -> Split:
        (source, limit), length = used_data(job)[role], job.recipe.max_length
        facts = json.loads((model_dir / "facts.json").read_text())
        template = facts["chat_template"] if job.task_settings.values()["chat_template"] else None

        def write(folder: Path) -> None:
            encoder = Encoder(load_tokenizer(model_dir), template, facts["special_tokens"], length)
            try:
                write_examples(encoder.examples(islice(rows.read(source), limit)), length, folder)
            except ValueError:
                raise BenchError(
                    f"No row of {source} has an answer within its first {length} tokens. Raise "
                    "max_length."
                ) from None
            own = {"pad_id": facts["pad_id"] or 0, "selects_logits": facts["selects_logits"]}
            counts = {name: getattr(encoder, name) for name in ("rows", "shortened", "dropped")}
            (folder / "facts.json").write_text(json.dumps(own | counts))

        content = source if source in sources.SYNTHETIC else sources.checksum(source)
        versions = LAYOUT_VERSION, _ENCODING_VERSION
        key = content_key(
            versions, content, limit, template, tokenizer_checksums(model_dir), length
        )
        folder = ensure(cache_dir() / "features" / key, write)
        counts, examples = json.loads((folder / "facts.json").read_text()), Examples(folder)
        dropped, shortened = counts["dropped"], counts["shortened"]
        left_out = f"left out {len(dropped):,} with no answer in the first {length:,} tokens"
        done = [f"{left_out} (the first is row {dropped[0]:,})"] if dropped else []
        done += [f"cut the end off {shortened:,}"] if shortened else []
        note = (
            f"Of the {counts['rows']:,} rows of data.{role}, bench {', and '.join(done)}. A larger "
            "max_length would keep more."
        )
        notes = (note,) if done else ()
        return Split(folder, examples.digest(), len(examples), notes)

    def score(
        self, job: Job, split: Split, outputs: Sequence[Path], run_dir: Path
    ) -> dict[str, float]:
        found = np.concatenate([np.load(path) for path in outputs])
        found = found[np.argsort(found["index"])]
        each: list[dict[str, float] | None] = [
            {"loss": float(row["loss"] / row["tokens"]), "tokens": int(row["tokens"])}
            for row in found
        ]
        for number in json.loads((split.folder / "facts.json").read_text())["dropped"]:
            each.insert(number - 1, None)
        (run_dir / "predictions.json").write_text(json.dumps(each, indent=1) + "\n")
        loss = float(found["loss"].sum() / found["tokens"].sum())
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}
