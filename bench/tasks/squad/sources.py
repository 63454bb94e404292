"""Resolves `data.train` and `data.eval`: an official file, synthetic questions, or a path."""

import functools
from pathlib import Path

from bench.cache import cache_dir
from bench.checksums import file_sha256
from bench.download import Download
from bench.errors import BenchError, explain_os_errors
from bench.job_keys import Job
from bench.tasks.protocol import Task, used_data
from bench.tasks.squad import synthetic
from bench.tasks.squad.data import Question, read_questions

_HOST = "https://rajpurkar.github.io/SQuAD-explorer/dataset"
OFFICIAL = {
    "squad2:train": Download(
        f"{_HOST}/train-v2.0.json",
        "68dcfbb971bd3e96d5b46c7177b16c1a4e7d4bdef19fb204502738552dede002",
    ),
    "squad2:dev": Download(
        f"{_HOST}/dev-v2.0.json",
        "80a5225e94905956a6446d296ca1093975c4d3b3260f1d6c8f68bc2ab77182d8",
    ),
}
SYNTHETIC = {f"synthetic:{split}": split for split in synthetic.SIZES}


class ReadsSquad(Task):
    """A task whose data may be one of the sources above."""

    def is_synthetic(self, job: Job) -> bool:
        return any(source in SYNTHETIC for source, _ in used_data(job).values())

    def missing(self, job: Job) -> list[str]:
        absent = [source for source, _ in used_data(job).values() if is_missing(source)]
        return [f"the data {source} ({cached_path(source)})" for source in absent]

    def fetch(self, job: Job) -> None:
        for source, _ in used_data(job).values():
            fetch(source)


def cached_path(source: str) -> Path:
    return cache_dir() / "data" / OFFICIAL[source].name


def is_missing(source: str) -> bool:
    return source in OFFICIAL and not cached_path(source).exists()


def fetch(source: str) -> None:
    if source in OFFICIAL:
        OFFICIAL[source].fetch(cached_path(source))


@functools.lru_cache(maxsize=4)
def questions(source: str) -> list[Question]:
    """Read the questions once per process, so that editing the file cannot change a run's score."""
    return read(source)


def read(source: str) -> list[Question]:
    if source in SYNTHETIC:
        return synthetic.generate(SYNTHETIC[source])
    return read_questions(_file(source))


@functools.cache
def checksum(source: str) -> str:
    """Hash the file's bytes, which is far quicker than reading its questions."""
    with explain_os_errors(f"Cannot read {source}", "Give a readable file."):
        return file_sha256(_file(source))


def _file(source: str) -> Path:
    if source in OFFICIAL:
        return OFFICIAL[source].fetch(cached_path(source))
    if not Path(source).exists():
        raise BenchError(
            f"The data {source!r} does not exist. Give a SQuAD file's path, or one of: "
            f"{', '.join([*OFFICIAL, *SYNTHETIC])}."
        )
    return Path(source)
