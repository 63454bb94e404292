"""Manages a run's checkpoint folders. Each is written atomically and verified before use."""

import json
import os
import shutil
from pathlib import Path

from bench.checksums import content_key, file_crc32
from bench.errors import BenchError
from bench.store.read import refuse_newer_format
from bench.store.schema import RunRecord
from bench.wire.rank_config import CHECKPOINT_FILES

FORMAT_VERSION = 2
"""Format 2 has its tensors in several pieces. A checkpoint without pieces is still of format 1."""
_KEPT = 2
"""Arms in lockstep need a checkpoint in common, even if they were killed between their writes."""


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:09d}"


def job_digest(record: RunRecord) -> str:
    return content_key(record.recipe, record.contents, record.workers)


def new_draft(run: Path) -> Path:
    draft = run / "checkpoints/draft"
    discard(draft)
    draft.mkdir(parents=True)
    return draft


def seal(draft: Path, step: int, job: str) -> None:
    """Add the manifest of checksums to a draft checkpoint, and flush it to disk."""
    files = _checksums(draft)
    version = 1 if files.keys() == set(CHECKPOINT_FILES) else FORMAT_VERSION
    manifest = {"format_version": version, "step": step, "job": job, "crc32": files}
    (draft / "manifest.json").write_text(json.dumps(manifest, indent=1))
    for path in (*draft.iterdir(), draft):
        _sync(path)


def publish(draft: Path, step: int) -> None:
    """Put a sealed draft in place, so that it survives a power cut, and delete old checkpoints."""
    run = draft.parent.parent
    discard(folder_of(run, step))  # it can only be a damaged one that a resume skipped
    draft.rename(folder_of(run, step))
    _sync(draft.parent)
    earlier = [each for each in steps(run) if each <= step]
    for old in set(steps(run)) - set(earlier[-_KEPT:]):
        discard(folder_of(run, old))


def steps(run: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in run.glob("checkpoints/step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def is_whole(run: Path, step: int, record: RunRecord) -> bool:
    folder = folder_of(run, step)
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        refuse_newer_format(folder, manifest["format_version"], FORMAT_VERSION)
        if manifest["job"] != job_digest(record):
            raise BenchError(
                f"{folder} was written for another job than that of run.json. Restore run.json, "
                "or start a new experiment."
            )
        checksums = _checksums(folder)
        return bool((manifest["step"], manifest["crc32"]) == (step, checksums))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
    except OSError as error:  # the checkpoint may be intact, and worth hours of training
        raise BenchError(
            f"Cannot read {folder}: {error.strerror}. Mend that, or delete it."
        ) from None


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _checksums(folder: Path) -> dict[str, int]:
    files = [*sorted(folder.glob("*.safetensors")), folder / CHECKPOINT_FILES[-1]]
    return {file.name: file_crc32(file) for file in files}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
