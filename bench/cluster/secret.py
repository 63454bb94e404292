"""The secret with which a host proves that it belongs to the experiment, by an HMAC challenge."""

import hmac
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.launch import process

VARIABLE = "BENCH_CLUSTER_SECRET"
UNSHARED = (
    "The hosts share neither the results folder nor a secret, so anyone who can reach host 0 could "
    f"join in a host's place. Set {VARIABLE} to one random value on all hosts."
)


def proof(secret: str, role: str, challenge: str) -> str:
    """The role keeps one side's proof from being replayed as the other's."""
    message = f"{role} {challenge}".encode(errors="replace")
    return hmac.new(os.fsencode(secret), message, "sha256").hexdigest() if secret else ""


def is_proved(secret: str, role: str, challenge: str, answer: object) -> bool:
    return hmac.compare_digest(
        proof(secret, role, challenge).encode(), ascii(answer)[1:-1].encode()
    )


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
    secret, draft = secrets.token_hex(32), file.with_name(f"{file.name}.draft")
    process.delete_with_bench(draft)
    process.delete_with_bench(file)
    with suppress(OSError):  # a host may be unable to write where host 0 keeps the results
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600)
        draft.write_text(secret)
        draft.replace(file)
    try:
        yield secret
    finally:
        with suppress(OSError):
            file.unlink()
            for folder in made:
                folder.rmdir()
        process.delete_with_bench(draft, False)
        process.delete_with_bench(file, False)
