"""Decides how the user's files are protected from their scripts, and what is let through."""

import atexit
import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

from bench.errors import BenchError, explain_os_errors, suggest
from bench.launch import caches, process
from bench.launch.layer import Change, Layer
from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program
from bench.launch.scratch import ScratchFolder, require_room
from bench.sandbox.order import Confinement, Method
from bench.textfile import expanded

METHOD_VARIABLE = "BENCH_SANDBOX"
EVERYTHING = Path("/")
"""To make this writable is to switch the protection off, as `--allow writes` does."""
_TRIAL = """
for folder in "$@"; do test -w "$folder" || { echo "cannot cover $folder"; exit 1; }; done
cd "$0" && rm -r old && mkdir old && echo new > old/file && grep -q new old/file
"""
_TRIAL_SECONDS = 60.0
_TEMPORARY_NAMES = re.compile(r"tmp|pymp-|torch|bench-[\w-]{8}$")
"""What libraries make in the temporary folder is not worth a mention."""
_MOST_NAMES = 6


class Protection:
    """One of these serves all launches of a workflow, so that they are confined alike."""

    def __init__(self, writable: Sequence[Path] = (), results: Path | None = None) -> None:
        self.writable = list(map(_writable_folder, writable))
        self.method: Method | None = None
        """It is None until `choose` is called, and stays so if all writes are allowed."""
        self._results = results and results.resolve()
        self._layers_folder = Path(tempfile.gettempdir()).resolve()
        self._warm: Layer | None = None
        """The caches that launches have made in places that are not let through."""
        self._built: dict[Path, Layer] = {}
        self._mentioned: set[str] = set()

    def choose(self, folders: Sequence[Path]) -> None:
        """Finds the first method that works for scripts in these folders, or else refuses."""
        if self.method or EVERYTHING in self.writable:
            return
        problems: dict[Method, str] = {}
        for method in _methods():
            for parent in self._places_for_layers(folders[0]):
                found = (_try_out(method, parent, folder) for folder in dict.fromkeys(folders))
                if not (problem := next(filter(None, found), None)):
                    self.method, self._layers_folder = method, parent
                    return
                problems[method] = problem
        reasons = "; ".join(f"{method}: {problem}" for method, problem in problems.items())
        raise BenchError(
            f"Nothing on this machine can keep a script away from your files ({reasons}). Run "
            "bench where user namespaces or ptrace are allowed. Or give --allow writes, and every "
            "launch will really overwrite and delete what the script does."
        )

    def cover(self, program: Program, ours: Mapping[Path, Path]) -> tuple[Layer, Confinement]:
        """Makes a launch's layer. `ours` maps further paths to the real folders behind them."""
        assert self.method
        layer, env = Layer(self._layers_folder), {**os.environ, **program.env}
        for root, built in self._built.items():
            if program.folder.is_relative_to(root):
                layer.start_from(built)
        if self._warm:
            layer.start_from(self._warm)
        for path in (path for path in self.writable if not path.exists()):
            with explain_os_errors(f"--writable {path} cannot be made", "Check the path."):
                path.mkdir(parents=True)
        through = {path: path for path in (*_caches(env, program.folder), *self.writable)}
        through |= {inside.resolve(): real.resolve() for inside, real in ours.items()}
        return layer, layer.confinement(self.method, through, _likely_folders(program, env))

    def lift(self, layer: Layer, folder: Path) -> list[str]:
        """Discards a launch's layer but for its caches. Returns where it changed the user's files,
        as seen from the `folder` in which it started, with the likeliest output folder first."""
        places, folder = Counter[str](), folder.resolve()
        built = {each.path for base in self._built.values() for each in base.changes()}
        for change in layer.changes():
            if change.place and change.is_cache:
                layer.hand_over(change.place, self._warm_layer())
            elif change.path not in built and not _is_temporary(change, folder):
                places[_shortly(change.path, folder)] += 1
        layer.discard()
        return sorted(places, key=lambda place: (place.startswith("/"), -places[place], place))

    @contextlib.contextmanager
    def building(self, root: Path, layer: Layer) -> Iterator[None]:
        """Meanwhile, scripts below `root` start from what a build has left in this layer."""
        self._built[root] = layer
        try:
            yield
        finally:
            self._built.pop(root).discard()

    def held_back(self, label: str, places: Sequence[str], services: Sequence[str]) -> str | None:
        """Returns the line that says what was held back, unless earlier ones have said it all."""
        places = [each for each in places if each not in self._mentioned]
        services = [each for each in services if each not in self._mentioned]
        self._mentioned.update(places, services)
        if len(places) > _MOST_NAMES:
            places = [*places[: _MOST_NAMES - 1], f"{len(places) - _MOST_NAMES + 1} more places"]
        parts = [f"its changes to {', '.join(places)}"] if places else []
        parts += [f"what it sent to {', '.join(services)}"] if services else []
        hint = " --writable PATH lets a folder through." if places else ""
        return f"Held back from {label}: {'; '.join(parts)}.{hint}" if parts else None

    def _places_for_layers(self, folder: Path) -> Iterator[Path]:
        """Saving costs what it would if the layer is on the script's own file system."""
        device = folder.stat().st_dev
        if self._results and self._layers_folder.stat().st_dev != device:
            nearest = next(p for p in (self._results, *self._results.parents) if p.exists())
            if nearest.is_dir() and nearest.stat().st_dev == device and os.access(nearest, os.W_OK):
                self._results.mkdir(parents=True, exist_ok=True)
                yield self._results
        yield self._layers_folder

    def _warm_layer(self) -> Layer:
        if not self._warm:
            self._warm = Layer(self._layers_folder)
            atexit.register(self._warm.discard)
        return self._warm


def _writable_folder(given: Path) -> Path:
    path = expanded(str(given))
    if str(path).startswith("~"):
        raise BenchError(f"--writable {given}: there is no such user. Give the whole path.")
    path = path.resolve()
    if path.is_file() or (path.suffix[1:].isalpha() and not path.exists()):
        raise BenchError(
            f"--writable {given} looks like a file, and only a folder can be let through. Give the "
            "folder that holds it. If a new folder is meant, make it first."
        )
    return path


def _methods() -> Sequence[Method]:
    methods: Sequence[Method] = get_args(Method)
    if not (wanted := os.environ.get(METHOD_VARIABLE)):
        return methods
    if wanted not in methods:
        raise BenchError(f"{METHOD_VARIABLE} cannot be {wanted!r}. {suggest(wanted, methods)}")
    return [method for method in methods if method == wanted]


def _try_out(method: Method, parent: Path, folder: Path) -> str | None:
    """Has a shell replace a folder. Returns what went wrong, if anything did."""
    with ScratchFolder() as scratch, contextlib.ExitStack() as cleanup:
        require_room(scratch)
        require_room(parent)
        (scratch / "old").mkdir()
        (file := scratch / "old/file").write_text("old")
        cleanup.callback((layer := Layer(parent)).discard)
        usual = folder, scratch, scratch.parent, Path(os.environ.get("HOME", folder))
        needed = [each.resolve() for each in usual if os.access(each, os.W_OK)]
        words = ["/bin/sh", "-c", _TRIAL, str(scratch), *map(str, needed)]
        shell = Program(words, folder, {"PATH": os.defpath})
        confinement = layer.confinement(method, {}, needed)
        tree = ProcessTree(shell, log := scratch / "log", confinement=confinement)
        cleanup.callback(tree.kill)
        if tree.wait(_TRIAL_SECONDS) != 0:
            problem = tree.problem or process.last_lines(log, 1) or "a trial did not end"
            return problem.removeprefix("/bin/sh ")
        return None if file.exists() and file.read_text() == "old" else "a write came through"


def _caches(env: Mapping[str, str], cwd: Path) -> Iterator[Path]:
    for path in caches.cache_folders(env, cwd):
        with contextlib.suppress(OSError):  # the script could not write there either
            path.mkdir(parents=True, exist_ok=True)
            yield path


def _likely_folders(program: Program, env: Mapping[str, str]) -> list[Path]:
    """The writable folders at or above the paths in the command and its environment."""
    named = re.findall(r"/[^\s=:,;'\"]+", "\n".join([*program.words, *env.values()]))
    found = set()
    for text in {str(program.folder), tempfile.gettempdir(), "/var/tmp", *named}:
        path = Path(os.path.realpath(text))
        folder = next(each for each in (path, *path.parents) if os.path.isdir(each))  # noqa: PTH112
        if os.access(folder, os.W_OK):
            found.add(folder)
    return sorted(found)


def _is_temporary(change: Change, folder: Path) -> bool:
    temporary = Path(tempfile.gettempdir()).resolve()
    if not change.path.parent.is_relative_to(temporary) or change.path.is_relative_to(folder):
        return False
    top = change.path.relative_to(temporary).parts[0]
    return bool(_TEMPORARY_NAMES.match(top)) and not (temporary / top).exists()


def _shortly(path: Path, folder: Path) -> str:
    if path.parent.is_relative_to(folder):
        return path.relative_to(folder).parts[0]
    if folder.is_relative_to(path.parent):  # nobody should be led to make all of that writable
        return str(path)
    first_new = next((p for p in reversed(path.parents) if not os.path.lexists(p)), None)
    return str(first_new or path.parent)
