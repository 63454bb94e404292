"""Computes checksums of files and values. Stored results and cache keys depend on each one."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from pathlib import Path


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def text_digest(parts: Iterable[str]) -> str:
    """Return the first 16 hex digits of the SHA-256 of the joined parts."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode())
    return digest.hexdigest()[:16]


def content_key(*values: object) -> str:
    """Return a short, stable name for values that can be written as JSON."""
    return text_digest([json.dumps(values, sort_keys=True)])
