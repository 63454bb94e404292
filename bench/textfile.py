"""Reads users' text files as they are saved: with a byte-order mark, UTF-16, CRLF or gzip."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from bench.errors import BenchError

MAX_BYTES = 4 * 2**30


class _Limited(io.RawIOBase):
    """Stops reading at a limit, because a small gzip file can unpack to any size."""

    def __init__(self, file: Any, path: Path, limit: int) -> None:
        self._file, self._path, self._limit, self._count = file, path, limit, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto1(buffer)
        self._count += count
        if self._count > self._limit:
            raise _too_large(self._path, self._limit)
        return count


@contextmanager
def open_bytes(path: Path, limit: int | None = None) -> Iterator[io.BufferedReader]:
    """Open a file, unpacking it if it is gzipped. Any failure to read it becomes a BenchError."""
    limit = limit or MAX_BYTES
    try:
        with path.open("rb") as file:
            if path.stat().st_size > limit:
                raise _too_large(path, limit)
            packed = file.peek(2).startswith(b"\x1f\x8b")
            yield io.BufferedReader(
                _Limited(gzip.GzipFile(fileobj=file) if packed else file, path, limit)
            )
    except FileNotFoundError:
        raise BenchError(f"{path} does not exist. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BenchError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from None
    except UnicodeError:
        raise BenchError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def as_text(file: io.BufferedReader, errors: str = "strict") -> IO[str]:
    """Decode a file in its own UTF encoding. Every kind of line end is read as a line feed."""
    # JSON's rule for telling the UTF encodings apart holds for any text that starts in ASCII.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)


def read_text(path: Path, limit_mib: int = 256) -> str:
    with open_bytes(path, min(MAX_BYTES, limit_mib * 2**20)) as file:
        return as_text(file).read()


def expanded(path: str) -> Path:
    """Expand `~`. Unlike Path.expanduser, this leaves the name of an unknown user as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        is_one_line = "\n" not in text.rstrip()
        at = f"line {error.lineno}, column {error.colno}"
        at = f"column {min(error.pos, len(text.rstrip())) + 1}" if is_one_line else at
        raise BenchError(
            f"{where} is not valid JSON: {error.msg} ({at}). "
            "Check that it is the right file and was copied whole."
        ) from None
    except (RecursionError, ValueError):
        raise BenchError(
            f"{where} is nested too deeply or holds an endless number. Check that it is the "
            "right file."
        ) from None


def checked_text(value: Any, name: str) -> str:
    """Return a field of a row of data, or raise ValueError if a tokenizer could not take it."""
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r:.40}, not text")
    value.encode()  # refuses lone surrogates here, not deep inside the tokenizer
    return value


def parquet_rows(data: bytes, path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(4096):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise BenchError(f"{path} is a damaged Parquet file ({error}). Copy it again.") from None


def _too_large(path: Path, limit: int) -> BenchError:
    size = f"{limit >> 30} GiB" if limit >= 2**30 else f"{limit >> 20} MiB"
    return BenchError(
        f"{path} holds more than {size}. Check that it is the right file, or give a smaller one."
    )
