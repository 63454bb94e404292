"""The secret with which a host proves that it belongs to the experiment, by an HMAC challenge."""

import hmac
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.drafts import draft_of
from bench.launch import process

VARIABLE = "BENCH_CLUSTER_SECRET"
_HOW = f"Make a secret once, with `openssl rand -hex 32`, and set {VARIABLE} to it on every host."
UNSHARED = (
    f"Host 0 has no {VARIABLE} and found no secret in its results folder, so it cannot tell the "
    f"other hosts from strangers. {_HOW}"
)
DIFFERENT = f"The joining host and host 0 do not have the same secret. {_HOW}"


def proof(secret: str, role: str, challenge: str) -> str:
    """The role keeps one side's proof from being replayed as the other's."""
    message = f"{role} {challenge}".encode(errors="replace")
    return hmac.new(os.fsencode(secret), message, "sha256").hexdigest()


def is_proved(secret: str, role: str, challenge: str, answer: object) -> bool:
    """Nothing proves an empty secret."""
    expected = proof(secret, role, challenge).encode()
    return bool(secret) and hmac.compare_digest(expected, ascii(answer)[1:-1].encode())


def read(file: Path, seconds: float) -> str:
    """Returns the secret in a file, unless that is too old to be of this experiment."""
    with suppress(OSError):
        if time.time() - file.stat().st_mtime < seconds:
            return file.read_text()
    return ""


@contextmanager
def offered(file: Path, seconds: float) -> Iterator[str]:
    """Yields the user's secret, or else a new one that host 0 can read if it shares the folder."""
    if known := os.environ.get(VARIABLE) or read(file, seconds):
        yield known
        return
    made = [folder for folder in file.parents if not folder.exists()]
    secret = secrets.token_hex(32)
    process.delete_with_bench(file)
    with suppress(OSError):  # a host may be unable to write where host 0 keeps the results
        file.parent.mkdir(parents=True, exist_ok=True)
        with draft_of(file) as draft:
            process.delete_with_bench(draft)
            draft.touch(0o600)
            draft.write_text(secret)
    try:
        yield secret
    finally:
        with suppress(OSError):
            file.unlink()
            for folder in made:
                folder.rmdir()
        process.delete_with_bench(file, False)
