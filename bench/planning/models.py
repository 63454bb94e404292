"""Get a model from the hub or a folder, and make the initial state that all arms load."""

import fnmatch
import functools
import json
import re
import sys
from pathlib import Path
from typing import Any

from bench.cache import cache_dir, ensure
from bench.checksums import content_key, file_sha256
from bench.download import with_retries
from bench.errors import BenchError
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
    files = [*(_SMALL_FILES if pretrained else _FILES_WITHOUT_WEIGHTS), _CHAT_TEMPLATE]
    return ensure(
        _source(model, pretrained), lambda partial: _download(model, partial, files, pretrained)
    )


def read_config(model: str) -> dict[str, Any]:
    """Planning needs the model's shape, and a dry run should not download its weights."""
    folder = _source(model, pretrained=False)
    if not folder.exists():
        folder = cache_dir() / "configs" / folder.name
        ensure(folder, lambda partial: _download(model, partial, ["config.json"], weights=False))
    config = parse_json(read_text(folder / "config.json"), folder / "config.json")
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
        raise BenchError(
            f"Cannot download the model {model}: {reason}\nCheck the name, or run `bench fetch` "
            "where there is a network and copy the cache, or set model to a local folder."
        ) from None
