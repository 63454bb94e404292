"""Feeds files and folders to the importers, and collects the launches that they find."""

import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import plugins
from bench.errors import BenchError
from bench.importers import step_lines
from bench.importers.cleaning import clean_text
from bench.importers.event_files import EventFile, is_event_file
from bench.importers.protocol import Importer, LoggedRun, distinct
from bench.importers.tables import JsonLines
from bench.store.schema import EXPERIMENT_FILE, RUN_FILE

# Weights and images are skipped inside a folder. They are read only if the user names them.
_BINARY = {".bin", ".ckpt", ".h5", ".jpg", ".npy", ".npz", ".onnx", ".params", ".png", ".pt"}
_BINARY |= {".pth", ".safetensors", ".arrow", ".parquet"}


@dataclass(frozen=True)
class ParsedLog:
    """Holds the launches that one importer found in one file or folder, in order."""

    source: Path
    files: Sequence[Path]
    format: str
    runs: list[LoggedRun]


class _Declined(BenchError):
    """A last-resort importer has refused a file. Inside a folder, that file is passed over."""


def importers() -> list[type[Importer]]:
    registered = [pkgutil.resolve_name(name) for name in plugins.references("importer").values()]
    return [*registered, JsonLines, *step_lines.BUILT_IN]


def read_paths(
    paths: Sequence[Path],
    columns: Mapping[str, str],
    note: Callable[[str], None],
    patterns: Sequence[str] = (),
) -> list[ParsedLog]:
    """Read the logs at `paths`. Each path must hold one; other files in a folder are skipped."""
    kinds = [step_lines.user_format(patterns)] if patterns else importers()
    found: dict[Path, list[ParsedLog]] = {}
    for path in _with_siblings_joined(paths):
        if not path.exists():
            raise BenchError(f"{path} does not exist. Check the path.")
        skipped: list[str] = []
        here = list(_read(path, kinds, columns, skipped.append))
        if not here and patterns:
            raise BenchError(f"No line of {path} matches the pattern with a step and a figure.")
        if not here:
            formats = "".join(f"\n  - {kind.format}" for kind in [*kinds, EventFile])
            raise BenchError(
                f"{path} holds no training log that bench knows. Nothing was imported. The known "
                f"formats are:{formats}\nFor a table, name its columns: --column step=NAME. For "
                "any other log, describe its lines with --pattern."
                + "".join(f"\n{message}" for message in skipped if "known log" not in message)
            )
        for message in skipped:
            note(message)
        found |= {each[0].source.resolve(): each for each in here}
    return [one for each in found.values() for one in each]


def read_files(
    source: Path, files: Sequence[Path], kinds: Sequence[type[Importer]], columns: Mapping[str, str]
) -> list[ParsedLog]:
    readers, refusals = [kind(columns) for kind in kinds], list[BenchError]()

    def call(reader: Importer, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except BenchError as error:
            if not reader.is_last_resort:
                raise
            readers.remove(reader)
            refusals.append(_Declined(str(error)))

    try:
        if is_event_file(files[0]):
            readers = [events := EventFile(columns)]
            call(events, events.load, files[0])
        else:
            for name, text in ((file.name, text) for file in files for text in clean_text(file)):
                for reader in list(readers):
                    reader.file_name = name
                    call(reader, reader.feed, text)
        for reader in list(readers):
            call(reader, reader.finish)
        used = [each for each in readers if each.runs and not each.is_last_resort]
        if not any(run.steps or run.timed_seconds for each in used for run in each.runs):
            others = [each for each in readers if each.runs and each.is_last_resort]
            # DeepSpeed's lines also appear in the logs of the tools that use it.
            used = [r for r in others if type(r) is not step_lines.DEEPSPEED] or others or used
        if refusals and not used:
            raise refusals[0]
        return [ParsedLog(source, files, each.format, distinct(each.runs)) for each in used]
    except BenchError as error:
        where = "" if str(source) in str(error) else f"{source}: "
        raise type(error)(f"{where}{error}") from None


def _with_siblings_joined(paths: Sequence[Path]) -> list[Path]:
    """Replace several files of one run, as a shell's * gives them, by the run's folder."""
    joined = []
    for path in paths:
        own = {file for kind in importers() for file in kind.files_of(path.parent)}
        joined.append(path.parent if path in own and len(own & {*paths}) > 1 else path)
    return list(dict.fromkeys(joined))


def _read(
    path: Path,
    kinds: Sequence[type[Importer]],
    columns: Mapping[str, str],
    note: Callable[[str], None],
) -> Iterator[list[ParsedLog]]:
    with_logs: set[Path] = set()
    if not path.is_dir():
        yield from filter(None, [read_files(path, [path], kinds, columns)])
        return
    for top, children, names in os.walk(path):
        folder = Path(top)
        children[:] = sorted(child for child in children if not child.startswith("."))
        if {RUN_FILE, EXPERIMENT_FILE} & set(names):
            children.clear()
            continue
        kind, own = next(((k, files) for k in kinds if (files := k.files_of(folder))), (None, []))
        whole = read_files(folder, own, [kind], columns) if kind else []
        timed = any(run.timed_seconds for each in whole for run in each.runs)
        logs = []
        files = [folder / name for name in names if not name.startswith(".")]
        for file in sorted(files, key=lambda file: ("tfevents" in file.name, file)):
            if file in own or not file.is_file() or file.suffix in _BINARY:
                continue
            if timed:
                if file.suffix in (".log", ".out"):
                    note(f"Passed over {file}: its folder is one run.")
            elif "tfevents" in file.name and (whole or with_logs & {folder, *folder.parents}):
                note(f"Passed over {file}: a log beside or above it may be of the same run.")
            else:
                try:
                    logs += [found] if (found := read_files(file, [file], kinds, columns)) else []
                except _Declined as error:
                    note(f"Passed over {error}")
                    continue
                if not found:
                    note(f"Passed over {file}: it is not a known log.")
                elif "tfevents" not in file.name:
                    with_logs.add(folder)
        with_logs |= {folder} if whole else set()
        # If the folder's own files have no timing, a log beside them describes that run better.
        yield from logs or filter(None, [whole])
        if any(run.steps for each in whole for run in each.runs):
            children[:] = [child for child in children if not child.startswith("checkpoint-")]
