"""Get a model from the hub or a folder, and make the initial state that all arms load."""

import errno
import fnmatch
import functools
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from bench.cache import cache_dir, ensure
from bench.checksums import content_key, file_sha256
from bench.download import with_retries
from bench.errors import BenchError, is_disk_full
from bench.jobs.assets import InitialState
from bench.launch.environment import Environment
from bench.tasks.protocol import Head
from bench.textfile import parse_json, read_text

_TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*"]
_TOKENIZER_FILES += ["merges.txt", "*.model"]
_FILES_WITHOUT_WEIGHTS = ["config.json", *_TOKENIZER_FILES]
_SMALL_FILES = [*_FILES_WITHOUT_WEIGHTS, "*.index.json"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_CHAT_TEMPLATE = "chat_template.*"
"""A model's digest, which stored runs have, leaves it out. A task hashes the tokens it gives."""
_ADAPTER = "adapter_config.json"
_HAS_AN_ADAPTER = (
    "it has a peft adapter, which bench would not train. Merge it with peft's merge_and_unload() "
    "and save the result, or give the base model alone. To train a new adapter, set lora_rank."
)
_STATE_VERSION = 2


class _Unreachable(BenchError):
    """A model could not be downloaded."""


def location(model: str) -> Path:
    if Path(model).is_absolute():
        if Path(model, _ADAPTER).exists():
            raise BenchError(f"model={model}: {_HAS_AN_ADAPTER}")
        if not Path(model, "config.json").is_file():
            raise BenchError(
                f"model={model} is not a folder with a config.json. Give a Hugging Face model "
                "folder or a hub name."
            )
        return Path(model)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise BenchError(f"model={model} is neither a folder nor a hub name such as owner/model.")
    return cache_dir() / "models" / model.replace("/", "--")


def _source(model: str, pretrained: bool) -> Path:
    """The folder that a job reads. A download without weights has a cache entry of its own, so
    that it is never mistaken for the whole model."""
    whole = location(model)
    return whole if pretrained or whole.exists() else cache_dir() / "tokenizers" / whole.name


def missing(model: str, pretrained: bool = True) -> list[str]:
    folder = _source(model, pretrained)
    what = "the model" if pretrained else "the configuration and tokenizer of"
    return [] if folder.exists() else [f"{what} {model} ({folder})"]


def fetch(model: str, pretrained: bool = True) -> Path:
    if Path(model).is_absolute():
        return location(model)  # the user's own folder, even if it began as a copy of an entry
    files = [*(_SMALL_FILES if pretrained else _FILES_WITHOUT_WEIGHTS), _CHAT_TEMPLATE]
    return _downloaded(_source(model, pretrained), model, files, pretrained)


def _downloaded(entry: Path, model: str, files: list[str], weights: bool) -> Path:
    try:
        return ensure(entry, lambda partial: _download(model, partial, files, weights))
    except _Unreachable:
        take_from_hub_cache(model, weights)
        if missing(model, weights):
            raise
        return _source(model, weights)


def take_from_hub_cache(model: str, pretrained: bool) -> None:
    """Copies a model that transformers has already downloaded, without asking the network."""
    from huggingface_hub import try_to_load_from_cache

    if not missing(model, pretrained):
        return
    if not isinstance(config := try_to_load_from_cache(model, "config.json"), str):
        return
    snapshot = Path(config).parent
    files = _files(snapshot, [*_FILES_WITHOUT_WEIGHTS, _CHAT_TEMPLATE])
    weights = next(filter(None, (_files(snapshot, [each]) for each in _WEIGHTS)), set[Path]())
    shards = {int(n) for file in weights for n in re.findall(r"-of-(\d+)", file.name)} or {1}
    has_tokenizer = _files(snapshot, ["tokenizer.json", "vocab.*", "*.model"])
    if (
        not has_tokenizer
        or (pretrained and shards != {len(weights)})
        or (snapshot / _ADAPTER).exists()
    ):
        return

    def copy(folder: Path) -> None:
        folder.mkdir()
        for file in files | (weights | _files(snapshot, ["*.index.json"]) if pretrained else set()):
            shutil.copyfile(file, folder / file.name)

    ensure(_source(model, pretrained), copy)


def read_config(model: str) -> dict[str, Any]:
    """Planning needs the model's shape, and a dry run should not download its weights."""
    folder = _source(model, pretrained=False)
    if not folder.exists():
        folder = _downloaded(cache_dir() / "configs" / folder.name, model, ["config.json"], False)
    config = parse_json(read_text(folder / "config.json", limit_mib=16), folder / "config.json")
    if not isinstance(config, dict):
        raise BenchError(f"{folder / 'config.json'} is not a model's configuration.")
    return config


def initial_state(model: str, head: Head, seed: int, pretrained: bool = True) -> InitialState:
    source = fetch(model, pretrained)

    def save(partial: Path) -> None:
        arguments = [str(source), head.model_class, head.settings, seed, str(partial), pretrained]
        try:
            Environment().ask("bench.worker.initial_state:save", arguments)
        except BenchError as error:
            if is_disk_full(error):
                raise OSError(errno.ENOSPC, str(error)[:200]) from None
            lacks_fast_tokenizer = not (source / "tokenizer.json").exists()
            if lacks_fast_tokenizer and re.search(
                r"(?i)tiktoken|sentencepiece|protobuf", str(error)
            ):
                raise BenchError(
                    f"The model {model} has only a SentencePiece tokenizer, which has to be "
                    "converted. Run `pip install sentencepiece protobuf`."
                ) from None
            raise BenchError(
                f"The model {model} cannot be loaded for this task: {str(error)[:600]}\n"
                "Give a Hugging Face model that suits the task, with a fast tokenizer. It needs "
                "weights too, unless you set pretrained=false."
            ) from None

    digest = _digest(source, [*_SMALL_FILES, *_WEIGHTS] if pretrained else _FILES_WITHOUT_WEIGHTS)
    # A folder without weights has one digest either way, and must fail when weights are wanted.
    drawn = [] if pretrained else ["drawn"]
    chat = [_digest(source, [_CHAT_TEMPLATE])] * (head.model_class == "AutoModelForCausalLM")
    key = content_key(_STATE_VERSION, digest, head.model_class, head.settings, seed, *drawn, *chat)
    folder = ensure(cache_dir() / "initial-states" / key, save)
    facts = json.loads((folder / "facts.json").read_text())
    tokenizer, names = tokenizer_files(model), facts["parameters"]
    return InitialState(folder, digest, facts["max_length"], head.model_class, names, tokenizer)


def tokenizer_files(model: str) -> list[Path]:
    return sorted(_files(_source(model, pretrained=False), [*_TOKENIZER_FILES, _CHAT_TEMPLATE]))


def _files(folder: Path, patterns: list[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _digest(folder: Path, patterns: list[str]) -> str:
    files = _files(folder, patterns)
    return content_key({file.name: _checksum(file, file.stat().st_mtime_ns) for file in files})


@functools.cache
def _checksum(file: Path, _modified: int) -> str:
    return file_sha256(file)


def _download(model: str, folder: Path, small_files: list[str], weights: bool) -> None:
    from huggingface_hub import hf_hub_download, model_info
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()

    def attempt() -> None:
        # These are the requests of from_pretrained. Some mirrors lack those of snapshot_download.
        info = model_info(model)
        names = [each.rfilename for each in info.siblings or () if "/" not in each.rfilename]
        if _ADAPTER in names:
            raise FileNotFoundError(_HAS_AN_ADAPTER)
        if "config.json" not in names:
            raise FileNotFoundError("it has no config.json")
        shards = next(filter(None, (fnmatch.filter(names, pattern) for pattern in _WEIGHTS)), [])
        if weights and not shards:
            raise FileNotFoundError("it has no PyTorch weights")
        small = {name for pattern in small_files for name in fnmatch.filter(names, pattern)}
        for name in [*sorted(small), *shards * weights]:
            # A plain folder, unlike the hub's tree of links, survives copying the cache.
            hf_hub_download(model, name, revision=info.sha, local_dir=folder)

    try:
        with_retries(attempt)
    except Exception as error:  # the hub client raises those of whichever HTTP library it uses
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if is_disk_full(error):
            raise OSError(errno.ENOSPC, reason) from None
        fix = (
            "Check the name, or run `bench fetch` where there is a network and copy the cache, or "
            "set model to a local folder."
        )
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            fix = (
                f"If the name is right, the model is gated or private: accept its terms at https://"
                f"huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN. {fix}"
            )
        raise _Unreachable(f"Cannot download the model {model}: {reason}\n{fix}") from None
