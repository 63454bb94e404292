"""Downloads files whose checksums are known, and retries after a failure."""

import http.client
import shutil
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.cache import ensure
from bench.checksums import file_sha256
from bench.errors import BenchError, is_disk_full

RETRY_SECONDS = (1.0, 4.0)


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]

    def fetch(self, target: Path) -> Path:
        """Download the file to `target` unless it is there. Verify its checksum in either case."""
        ensure(target, lambda partial: self._download(partial, target))
        if file_sha256(target) != self.sha256:
            raise BenchError(f"{target} has the wrong checksum. Delete it and run `bench fetch`.")
        return target

    def _download(self, partial: Path, target: Path) -> None:
        fix = f"Put a copy at {target}, or name a local file with --set data.train=/data.eval=."

        def attempt() -> None:
            with urllib.request.urlopen(self.url, timeout=60) as source, partial.open("wb") as file:
                shutil.copyfileobj(source, file)
            if (found := file_sha256(partial)) != self.sha256:
                raise http.client.HTTPException(f"it has the checksum {found}, not {self.sha256}")

        try:
            with_retries(attempt)
        except (OSError, http.client.HTTPException) as error:
            if is_disk_full(error):
                raise
            raise BenchError(f"Cannot download {self.url}: {error}. {fix}") from None


def with_retries(attempt: Callable[[], None]) -> None:
    """Call `attempt`, and retry if it fails, unless a server refused or the disk is full."""
    for seconds in RETRY_SECONDS:
        try:
            return attempt()
        except Exception as error:
            response = getattr(error, "response", None)
            status = getattr(error, "code", None) or getattr(response, "status_code", None)
            if status in (400, 401, 403, 404, 410) or is_disk_full(error):
                raise
        time.sleep(seconds)
    return attempt()
