"""Resolves a text task's `data.train` and `data.eval`, which name CoLA or a file."""

from pathlib import Path

from bench.cache import cache_dir, ensure
from bench.checksums import file_sha256
from bench.download import Download
from bench.errors import BenchError, explain_os_errors

_COLA = (
    "https://raw.githubusercontent.com/nyu-mll/CoLA-baselines/master/acceptability_corpus/"
    "cola_public/raw"
)
NAMED = {
    "cola:train": [
        Download(
            f"{_COLA}/in_domain_train.tsv",
            "f320a10f92d3bce6b29152fde322a362eac39238e50d8de0c8815457fdf4fc12",
        )
    ],
    # Together they are GLUE's dev set.
    "cola:dev": [
        Download(
            f"{_COLA}/in_domain_dev.tsv",
            "77176f6a03faa5a1c4f23c69971fc1bff565931112fb65af47b2d6e24b7f42f7",
        ),
        Download(
            f"{_COLA}/out_of_domain_dev.tsv",
            "201b9c57b2a20f1282242eec0ed8995729e3be19c29a46c047b3727338836c05",
        ),
    ],
}


def missing(source: str) -> list[str]:
    files = [_cached(part) for part in NAMED.get(source, ())]
    return [f"the data {source} ({file})" for file in files if not file.exists()]


def path(source: str) -> Path:
    """Return the file that holds the data, downloading it first if it is missing."""
    if source not in NAMED:
        if not Path(source).is_file():
            raise BenchError(
                f"The data {source!r} is not a file. Set data.train and data.eval to files, or to "
                f"{' and '.join(NAMED)}."
            )
        return Path(source)
    parts = [part.fetch(_cached(part)).read_bytes().rstrip(b"\n") for part in NAMED[source]]
    joined = cache_dir() / "data" / f"{source.replace(':', '-')}.tsv"
    return ensure(joined, lambda partial: partial.write_bytes(b"\n".join([*parts, b""])))


def checksum(file: Path) -> str:
    with explain_os_errors(f"Cannot read {file}", "Give a readable file."):
        return file_sha256(file)


def _cached(part: Download) -> Path:
    return cache_dir() / "data" / "cola" / part.name
