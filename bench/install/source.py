"""Downloads Horovod's source archive into the cache, and verifies its checksum."""

import shutil
import sys
from pathlib import Path

from bench.cache import cache_dir, ensure
from bench.checksums import file_sha256
from bench.errors import BenchError
from bench.install.steps import pip, run_step, scratch_folder

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


def cached_source() -> Path | None:
    """Return the verified archive, or None if it is not cached. This never uses the network."""
    return _checked(_archive()) if _archive().exists() else None


def fetch_source() -> Path:
    """Return the verified archive, downloading it first if necessary."""
    return _checked(ensure(_archive(), _download))


def _archive() -> Path:
    return cache_dir() / "horovod" / f"horovod-{VERSION}.tar.gz"


def _checked(archive: Path) -> Path:
    found = file_sha256(archive)
    if found != SHA256:
        raise BenchError(
            f"{archive} is not Horovod {VERSION}: its SHA-256 is {found}, not {SHA256}. "
            "Delete it and run the command again with network access."
        )
    return archive


def _download(destination: Path) -> None:
    with scratch_folder() as folder:
        # pip runs the archive's setup.py even to download it, so pip must check the hash first.
        wanted = folder / "requirements.txt"
        wanted.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        options = ["--require-hashes", "--no-deps", "--no-binary", "horovod"]
        run_step(
            f"Downloading Horovod {VERSION}",
            pip(sys.executable, "download", *options, "--requirement", wanted, "--dest", folder),
            log_name="download.log",
            fix="Check that pip is installed and reaches its index, or run `bench fetch` on a "
            "machine with network access and copy its cache here.",
        )
        shutil.move(Path(folder, _archive().name), destination)
