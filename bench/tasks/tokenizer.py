"""Reads the tokenizer that is saved with a model's initial state."""

from pathlib import Path

from tokenizers import Tokenizer

from bench.checksums import file_sha256


def load_tokenizer(model_dir: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokenizer_checksums(model_dir: Path) -> list[str]:
    return [file_sha256(model_dir / name) for name in ("tokenizer.json", "facts.json")]
