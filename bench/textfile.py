"""Read users' text files as people save them: any byte-order mark, UTF-16, CRLF, gzip."""

import codecs
import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Any

from bench.errors import BenchError

MAX_BYTES = 4 * 2**30


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read() if path.stat().st_size <= MAX_BYTES else None
        if data and data.startswith(b"\x1f\x8b"):
            data = _gunzip(data)
    except FileNotFoundError:
        raise BenchError(f"{path} does not exist. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BenchError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from None
    if data is None:
        raise BenchError(f"{path} holds more than {MAX_BYTES >> 30} GiB. Give a smaller file.")
    return data


def decode(data: bytes, path: Path) -> str:
    try:
        # JSON's rule for telling the UTF encodings apart holds for any text that starts in ASCII.
        text = codecs.decode(data, json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise BenchError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BenchError(
            f"{where} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno}). "
            "Check that it is the right file and was copied whole."
        ) from None
    except (RecursionError, ValueError):
        raise BenchError(
            f"{where} is nested too deeply or holds an endless number. Check that it is the "
            "right file."
        ) from None


def _gunzip(data: bytes) -> bytes | None:
    parts: list[bytes] = []
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while part := file.read(2**24):
            parts.append(part)
            if len(parts) * 2**24 > MAX_BYTES:
                return None
    return b"".join(parts)
