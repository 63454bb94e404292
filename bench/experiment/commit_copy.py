"""The variables with which a script runs a commit's copy of the code, and not the checkout's."""

import json
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from bench.experiment.checkouts import Repository, git
from bench.wire.observed import COMMIT_COPY_VARIABLE


def variables_for(repository: Repository, copy: Path, compared: Collection[str]) -> dict[str, str]:
    """`copy` comes from `repository.checkout`. `compared` has the two commits between which the
    user looks for a difference, or the one that is compared with the working tree.

    `observer/startup/bench_commit_copy.py` acts on these variables inside the launch.
    """
    changed = _listed(repository.root, "diff", "--name-only", "--no-renames", *compared)
    files = {*_listed(repository.root, "ls-files", "--recurse-submodules"), *changed}
    files.update(_listed(copy, "ls-files"))
    folders = {str(folder) for file in files for folder in PurePosixPath(file).parents}
    description = {
        "checkout": str(repository.root.resolve()),
        "copy": str(copy.resolve()),
        "tracked": sorted(files | folders),
        "changed": sorted({_importable(file, files) for file in changed}),
    }
    (file := copy / ".git/bench-commit-copy.json").write_text(json.dumps(description))
    paths = [str(path) for path in (copy / "src", copy) if path.is_dir()]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), COMMIT_COPY_VARIABLE: str(file)}


def _listed(folder: Path, command: str, *words: str) -> list[str]:
    return list(filter(None, git(folder, command, "-z", *words, "--").split("\0")))


def _importable(file: str, files: Collection[str]) -> str:
    """Returns the outermost package that the file is part of, or else the file."""
    packages = [str(each) for each in PurePosixPath(file).parents if f"{each}/__init__.py" in files]
    return packages[-1] if packages else file
