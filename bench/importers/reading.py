"""Feeds files and folders to the importers, and collects the launches that they find."""

import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import plugins
from bench.errors import BenchError
from bench.importers.cleaning import clean_text
from bench.importers.protocol import Importer, LoggedRun, distinct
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


def importers() -> list[type[Importer]]:
    return [pkgutil.resolve_name(name) for name in plugins.references("importer").values()]


def read_paths(
    paths: Sequence[Path], columns: Mapping[str, str], note: Callable[[str], None]
) -> list[ParsedLog]:
    """Read the logs at `paths`. Each path must hold one; other files in a folder are skipped."""
    found: dict[Path, list[ParsedLog]] = {}
    for path in _with_siblings_joined(paths):
        if not path.exists():
            raise BenchError(f"{path} does not exist. Check the path.")
        skipped: list[str] = []
        here = list(_read(path, columns, skipped.append))
        if not here:
            formats = "".join(f"\n  - {kind.format}" for kind in importers())
            raise BenchError(
                f"{path} holds no training log that bench knows. Nothing was imported. The known "
                f"formats are:{formats}\nFor a CSV file, name its columns: --column step=NAME."
            )
        for message in skipped:
            note(message)
        found |= {each[0].source.resolve(): each for each in here}
    return [one for each in found.values() for one in each]


def read_files(
    source: Path, files: Sequence[Path], kinds: Sequence[type[Importer]], columns: Mapping[str, str]
) -> list[ParsedLog]:
    readers = [kind(columns) for kind in kinds]
    try:
        for text in (text for file in files for text in clean_text(file)):
            for reader in readers:
                reader.feed(text)
        for reader in readers:
            reader.finish()
        return [ParsedLog(source, files, r.format, distinct(r.runs)) for r in readers if r.runs]
    except BenchError as error:
        where = "" if str(source) in str(error) else f"{source}: "
        raise BenchError(f"{where}{error}") from None


def _with_siblings_joined(paths: Sequence[Path]) -> list[Path]:
    """Replace several files of one run, as a shell's * gives them, by the run's folder."""
    joined = []
    for path in paths:
        own = {file for kind in importers() for file in kind.files_of(path.parent)}
        joined.append(path.parent if path in own and len(own & {*paths}) > 1 else path)
    return list(dict.fromkeys(joined))


def _read(
    path: Path, columns: Mapping[str, str], note: Callable[[str], None]
) -> Iterator[list[ParsedLog]]:
    kinds = importers()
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
        for file in (folder / name for name in sorted(names) if not name.startswith(".")):
            if file in own or not file.is_file() or file.suffix in _BINARY:
                continue
            if timed:
                if file.suffix in (".log", ".out"):
                    note(f"Passed over {file}: its folder is one run.")
            elif found := read_files(file, [file], kinds, columns):
                logs.append(found)
            else:
                note(f"Passed over {file}: it is not a known log.")
        # If the folder's own files have no timing, a log beside them describes that run better.
        yield from logs or filter(None, [whole])
        if any(run.steps for each in whole for run in each.runs):
            children[:] = [child for child in children if not child.startswith("checkpoint-")]
