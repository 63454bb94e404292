"""A script's evidence in one file, for `bench check --save` and `--baseline`.

It is a zip archive of JSON, and in a full record of raw values. docs/records.md has the format.
"""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from lzma import LZMAError
from pathlib import Path

from bench import units
from bench.drafts import draft_of
from bench.errors import BenchError, explain_os_errors
from bench.store.read import read_record
from bench.store.schema import RUN_FILE, RunRecord

_DETAILED_STEPS = 8
"""So many steps keep a figure for each module, by which a check names the one that differs."""
_MEMBER = re.compile(r"run\.json|rows\.json|steps\.jsonl|weights/(index\.json|[0-9a-f]{32})")
_MOST_TEXT_BYTES = 2**26


def require_free(file: Path) -> None:
    """Refuses, before any launch, a file that could not be written or that is something else."""
    if not file.parent.is_dir():
        raise BenchError(f"--save {file}: there is no folder {file.parent}. Make it first.")
    if file.exists():
        fix = f"--save {file} exists, and is no record of bench's. Choose another name."
        with _opened(file, fix) as archive, archive.open(RUN_FILE) as run:
            is_ours = run.read(100).startswith(b'{"format_version":')
            if not is_ours or not all(map(_MEMBER.fullmatch, archive.namelist())):
                raise BenchError(fix)


def write(file: Path, run: RunRecord, baseline: Path, is_full: bool) -> None:
    """`baseline` is the folder in which the first script of a check leaves its evidence."""
    hosts = [host.model_copy(update={"name": ""}) for host in run.hosts]
    options = {key: value for key, value in run.options.items() if key not in ("cwd", "python")}
    private = {"hosts": hosts, "options": options, "python": None, "owner": None, "controls": {}}
    run = run.model_copy(update=private, deep=True)
    for seen in filter(None, (probe.observed for probe in run.probes)):
        seen.python = None
    with (
        explain_os_errors(f"Cannot write {file}", "Choose another place."),
        draft_of(file) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_LZMA) as archive,
    ):
        archive.writestr(RUN_FILE, run.model_dump_json())
        _add_evidence(archive, baseline, is_full)


def _add_evidence(archive: zipfile.ZipFile, baseline: Path, is_full: bool) -> None:
    if (rows := baseline / "rows.json").exists():
        archive.write(rows, rows.name)
    if (steps := baseline / "steps.jsonl").exists():
        with steps.open() as lines:
            archive.writestr(steps.name, "".join(islice(lines, _DETAILED_STEPS)))
    for weights in baseline.glob("weights/*") if is_full else ():
        archive.write(weights, f"weights/{weights.name}", zipfile.ZIP_STORED)


def unpack(file: Path, baseline: Path) -> RunRecord:
    """Puts the evidence where a check's first script would have left it."""
    fix = f"--baseline {file} is no record, or is damaged. Make one with `bench check --save`."
    with _opened(file, fix) as archive:
        members = archive.infolist()
        text = sum(each.file_size for each in members if ".json" in each.filename)
        if text > _MOST_TEXT_BYTES:
            raise BenchError(f"{file} has more than {units.size(_MOST_TEXT_BYTES)} of JSON. {fix}")
        baseline.mkdir(parents=True, exist_ok=True)
        if (size := sum(each.file_size for each in members)) > shutil.disk_usage(baseline).free:
            raise BenchError(f"{file} needs {units.size(size)} of disk. Free some, or set TMPDIR.")
        # A later release may add members, which this one then does without.
        archive.extractall(baseline, [each for each in members if _MEMBER.fullmatch(each.filename)])
    try:
        return read_record(baseline / RUN_FILE, RunRecord)
    except BenchError as error:
        raise BenchError(str(error).replace(str(baseline / RUN_FILE), str(file))) from None


@contextmanager
def _opened(file: Path, fix: str) -> Iterator[zipfile.ZipFile]:
    with explain_os_errors(f"Cannot read {file}", "Check the path."):
        try:
            with zipfile.ZipFile(file) as archive:
                archive.getinfo(RUN_FILE)
                yield archive
        except (zipfile.BadZipFile, KeyError, EOFError, RuntimeError, zlib.error, LZMAError):
            raise BenchError(fix) from None
