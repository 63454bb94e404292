"""Caches a large event file's parsed form beside it, for as long as the file is unchanged."""

import json
import zipfile
from pathlib import Path

import numpy as np

from bench.checksums import file_crc32
from bench.drafts import draft_of
from bench.store.lines import Parsed


def save(path: Path, parsed: Parsed) -> None:
    about = {
        "size": path.stat().st_size,
        "modified": path.stat().st_mtime_ns,
        "crc32": file_crc32(path),
        "others": parsed.others,
        "bad_lines": parsed.bad_lines,
    }
    text = np.frombuffer(json.dumps(about).encode(), np.uint8)
    with draft_of(path.with_suffix(".npz")) as draft, draft.open("wb") as file:
        np.savez(file, about=text, steps=parsed.steps, samples=parsed.samples, gpus=parsed.gpus)


def load(path: Path) -> Parsed | None:
    """Return the cached form, or None if it is missing, stale, damaged or has other columns."""
    try:
        with path.with_suffix(".npz").open("rb") as file, np.load(file) as arrays:
            about, now = json.loads(arrays["about"].tobytes()), path.stat()
            if about["size"] != now.st_size:
                return None
            # A copied file has another modification time, but the same content.
            touched = about["modified"] != now.st_mtime_ns
            if touched and about["crc32"] != file_crc32(path):
                return None
            tables = {name: arrays[name] for name in ("steps", "samples", "gpus")}
        if any(table.dtype != getattr(Parsed(), name).dtype for name, table in tables.items()):
            return None
        others = [(number, fields) for number, fields in about["others"]]
        return Parsed(**tables, others=others, bad_lines=about["bad_lines"])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
