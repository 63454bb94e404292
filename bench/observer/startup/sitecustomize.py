"""Python runs this file at start-up, because bench has put its folder first on PYTHONPATH.

It holds back what the script would publish, and starts the observer once torch has been imported.
Any Python that a launch starts reads it, so it uses only syntax that old versions understand.
"""

import errno
import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).absolute().parent
_WATCHED = ("torch", "deepspeed", "safetensors.torch", "torch._inductor.config")
"""These are listed in advance, since one of the others may be what imports torch."""
_OLDEST_TORCH = (2, 4)
"""Before 2.3, torch.compile removes the optimizers' hooks, by which the observer knows a step. In
2.3 it runs the observer's module hooks on its fake tensors."""


class _AfterImport:
    """Calls a function once a module has been imported. It stays installed after its first call,
    since libraries also ask for a module's spec without importing it."""

    def __init__(self) -> None:
        self._waiting: Any = {name: [] for name in _WATCHED}
        self._searching: Any = set()

    def register(self, name: str, function: Any) -> None:
        if name in self._waiting or name not in sys.modules:
            self._waiting.setdefault(name, []).append(function)
        else:
            function(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: Any) -> None:
                execute(module)
                for function in self._waiting.pop(module.__name__, ()):
                    function(module)

            spec.loader.exec_module = execute_and_call
        return spec


def _refuse_if_too_old(torch: Any, scratch: Path) -> None:
    """This comes before the observer is imported, which may itself fail under an old torch."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        (scratch / "refusal").write_text(
            f"{sys.executable} has torch {torch.__version__}, and bench can only follow a script's "
            f"steps under torch {oldest} or later. Upgrade torch there, or time the script as a "
            "`command` arm."
        )
        os._exit(70)


def _start_observer(scratch: Path, finder: _AfterImport) -> None:
    """Imports bench by path and then hides it again, since the user may have a `bench` too."""

    def take_out() -> Any:
        names = [name for name in sys.modules if name.split(".")[0] == "bench"]
        return {name: sys.modules.pop(name) for name in names}

    theirs = take_out()
    try:
        spec: Any = importlib.util.spec_from_file_location(
            "bench", _HERE.parents[1] / "__init__.py"
        )
        sys.modules["bench"] = importlib.util.module_from_spec(spec)
        importlib.import_module("bench.observer.start").start(scratch, finder.register)
    except Exception:
        import traceback

        (scratch / "fault").write_text(traceback.format_exc())
        os._exit(70)
    # torch.compile imports the module of each hook that it traces, so they need names of their own.
    for name, module in take_out().items():
        module.__name__ = f"_observing_{name}"
        sys.modules[module.__name__] = module
    sys.modules.update(theirs)


def _rename_or_copy(rename: Any, src: Any, dst: Any, **descriptors: Any) -> None:
    """The sandbox has more mounts than the real system, and an overlay without privileges cannot
    rename a real folder. Both refuse a rename as if it crossed devices, and `mv` then copies."""
    try:
        rename(src, dst, **descriptors)
        return
    except OSError as error:
        if error.errno != errno.EXDEV or any(descriptors.values()):
            raise
    import shutil
    import tempfile

    source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
    is_folder = source.is_dir() and not source.is_symlink()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "draft")
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        rename(draft, target)
    if is_folder:
        shutil.rmtree(source)
    else:
        source.unlink()


def _run_the_environments_own() -> None:
    others = [entry for entry in sys.path if Path(entry).absolute() != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _main() -> None:
    scratch = Path(os.environ.get("BENCH_OBSERVER", "/nonexistent"))
    if scratch.is_dir():
        (scratch / f"python-{os.getpid()}").touch()
        os.rename = functools.partial(_rename_or_copy, os.rename)
        os.replace = functools.partial(_rename_or_copy, os.replace)
        commit_copy = os.environ.get("BENCH_COMMIT_COPY")
        if commit_copy:
            importlib.import_module("bench_commit_copy").install(Path(commit_copy), scratch)
        finder = _AfterImport()
        sys.meta_path.insert(0, finder)
        finder.register("torch", lambda torch: _refuse_if_too_old(torch, scratch))
        for name, function in importlib.import_module("bench_publishing").AFTER_IMPORT:
            finder.register(name, function)
        if os.environ.get("BENCH_SEEDS"):
            importlib.import_module("bench_seeds").install(finder.register, scratch)
        finder.register("torch", lambda _: _start_observer(scratch, finder))
    _run_the_environments_own()


_main()
