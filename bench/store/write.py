"""Create experiment and run folders. Nothing that exists is ever overwritten by another run."""

import re
import secrets
from datetime import datetime, timezone
from pathlib import Path

from bench.errors import BenchError
from bench.store.schema import RUN_FILE, RunRecord, Stored


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def slug(text: str) -> str:
    """A label or name as part of a file name; it can never choose a path."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:40].strip("-") or "x"


def new_experiment_folder(results: Path, name: str) -> Path:
    stamp = datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S")
    folder = results.absolute() / f"{stamp}-{slug(name)}-{secrets.token_hex(3)}"
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise BenchError(
            f"Cannot create a folder in {results}: {error.strerror}. Choose another with --out."
        ) from None
    return folder


def new_run_folder(folder: Path, record: RunRecord) -> Path:
    folder.mkdir()
    write_record(folder / RUN_FILE, record)
    return folder


def write_record(path: Path, record: Stored) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")
    draft.replace(path)
