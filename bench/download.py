"""Download a file whose checksum is known."""

import http.client
import shutil
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from bench.cache import ensure, file_sha256
from bench.errors import BenchError


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]

    def fetch(self, target: Path) -> Path:
        """Download to `target` unless it is there. Either way its checksum is verified."""
        ensure(target, lambda partial: self._download(partial, target))
        if file_sha256(target) != self.sha256:
            raise BenchError(f"{target} has the wrong checksum. Delete it and run `bench fetch`.")
        return target

    def _download(self, partial: Path, target: Path) -> None:
        fix = f"Put a copy at {target}, or name a local file with --set data.train=/data.eval=."
        with partial.open("wb") as file:
            try:
                with urllib.request.urlopen(self.url, timeout=60) as response:
                    shutil.copyfileobj(response, file)
            except (OSError, http.client.HTTPException) as error:
                raise BenchError(f"Cannot download {self.url}: {error}. {fix}") from None
        if (found := file_sha256(partial)) != self.sha256:
            raise BenchError(f"{self.url} has the checksum {found}, not {self.sha256}. {fix}")
