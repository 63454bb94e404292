"""Makes a launch run the code of one commit's copy, and never that of the user's checkout.

An editable install, PYTHONPATH or the script itself may point into the checkout, and a package of
the repository may be installed. Every commit would then run the same code and look identical.
`bench.experiment.commit_copy` writes the file that `install` reads.
"""

from __future__ import annotations

import filecmp
import importlib.machinery as machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

_BENCH = Path(__file__).resolve().parents[2]
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


class _CommitCopy:
    """`tracked` has git's files and their folders, and `changed` the packages and lone files that
    differ between the commits. Both are relative to the top of the repository."""

    def __init__(self, checkout: str, copy: str, tracked: list[str], changed: list[str]) -> None:
        self._checkout, self._copy = Path(checkout), Path(copy)
        self._tracked, self._changed = set(tracked), changed
        self._is_working_tree = checkout == copy

    def counterpart(self, path: str) -> Path | None:
        """Returns the place in the copy of a file or folder that the checkout tracks."""
        if self._is_working_tree:
            return None
        real = os.path.realpath(path)
        if not f"{real}/".startswith(f"{self._checkout}/") or f"{real}/".startswith(f"{_BENCH}/"):
            return None
        relative = os.path.relpath(real, self._checkout)
        return self._copy / relative if relative in self._tracked else None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Asks the other finders, such as that of an editable install, and corrects the answer."""
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        asked = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec = next(filter(None, asked), None)
        if not (spec and spec.has_location and spec.origin):
            return spec
        own = self.counterpart(spec.origin) or self._source_of(name, Path(spec.origin))
        if not own:
            return spec
        if not own.exists():
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return importlib.util.spec_from_file_location(name, own)

    def _source_of(self, name: str, installed: Path) -> Path | None:
        """Returns the commit's own file if this is an installed copy of other code than its."""
        is_package = installed.name == "__init__.py"
        ending = "/" + name.replace(".", "/") + ("" if is_package else ".py")
        matching = [each for each in self._changed if f"/{each}".endswith(ending)]
        is_in_environment = self._is_working_tree and "-packages/" in str(installed)
        if not matching or (self._copy in installed.parents and not is_in_environment):
            return None
        if is_package:
            return self._source_of_package(installed.parent, matching)
        if installed.parent == Path(os.__file__).parent or installed.suffix != ".py":
            return None
        for module in (self._copy / each for each in matching):
            project = module.parent.parent if module.parent.name == "src" else module.parent
            # A bare name proves little: many a folder of scripts has a six.py or a utils.py.
            if "." in name or any((project / file).exists() for file in _PROJECT_FILES):
                return module
        return None

    def _source_of_package(self, installed: Path, matching: list[str]) -> Path | None:
        """A copy shares most of its files' names, which tells it from a namesake, as `datasets`."""
        files = [str(file.relative_to(installed)) for file in installed.rglob("*.py")]
        sources = [
            self._copy / folder
            for folder in matching
            if sum(f"{folder}/{file}" in self._tracked for file in files) > len(files) / 2
        ]
        if not sources:
            return None
        source = max(sources, key=Path.exists)  # the package may have moved
        own = [str(each.relative_to(source)) for each in source.rglob("*") if each.is_file()]
        own = [file for file in own if "__pycache__" not in file]
        same, different, missing = filecmp.cmpfiles(source, installed, own, shallow=False)
        # If --setup has installed this very commit, that copy also has what the build added.
        if same and not different and not any(file.endswith(".py") for file in missing):
            return None
        return source / "__init__.py"


class _FolderFinder(machinery.FileFinder):
    """Searches the copy in place of a folder of the checkout that is on a search path."""

    def __init__(self, commit: _CommitCopy, folder: str) -> None:
        own = commit.counterpart(folder)
        if not own or Path(folder).is_file():  # Python asks about the main script too
            raise ImportError("the usual finder takes this folder")
        super().__init__(str(own), *_LOADERS)
        # Untracked Python is no commit's. An extension would have been built from another commit.
        self._commit, self._untracked = commit, machinery.FileFinder(folder, *_LOADERS[1:])

    def find_spec(self, name: str, target: Any = None) -> Any:
        if spec := super().find_spec(name, target):
            return spec
        if spec := self._untracked.find_spec(name, target):
            places = spec.submodule_search_locations or [str(spec.origin)]
            return None if self._commit.counterpart(places[0]) else spec
        return None


def install(description: Path, scratch: Path) -> None:
    fields = json.loads(description.read_text())
    changed_files = set(fields.pop("changed_files"))
    commit, changed_names = _CommitCopy(**fields), {Path(each).name for each in changed_files}

    def is_a_changed_input(file: str, flags: int) -> bool:
        """Such as a configuration that is read by its absolute path. The name is a quick test."""
        if file.rpartition("/")[2] not in changed_names or flags & os.O_WRONLY:
            return False
        own = commit.counterpart(file)
        return own is not None and os.path.relpath(own, fields["copy"]) in changed_files

    def refuse_the_checkouts_files(event: str, arguments: Any) -> None:
        """For what no import loads: a main script, runpy, or a module that is loaded by path."""
        if event not in ("exec", "open"):
            return
        file = str(getattr(arguments[0], "co_filename", arguments[0]))
        if event == "open" and not file.endswith(".py") and is_a_changed_input(file, arguments[2]):
            (scratch / "refusal").write_text(
                f"it reads {os.path.realpath(file)} from your checkout, although that file differs "
                "between the commits. Reach it by a relative path."
            )
            os._exit(70)
        if (event == "exec" or file.endswith(".py")) and commit.counterpart(file):
            (scratch / "refusal").write_text(
                f"it runs {os.path.realpath(file)}, which is the file in your checkout, so every "
                "commit would run the same code. Reach it by a relative path, or by importing it."
            )
            os._exit(70)

    sys.meta_path.insert(0, commit)
    sys.path_hooks.insert(0, lambda folder: _FolderFinder(commit, folder))
    sys.path_importer_cache.clear()
    sys.addaudithook(refuse_the_checkouts_files)
