"""The variables with which a script runs a commit's copy of the code, and not the checkout's."""

import json
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from bench.experiment.checkouts import Repository
from bench.git import listed
from bench.wire.observed import COMMIT_COPY_VARIABLE


def variables_for(repository: Repository, copy: Path, compared: Collection[str]) -> dict[str, str]:
    """For `bench bisect`, which also makes the top of the copy importable."""
    paths = [str(path) for path in (copy / "src", copy) if path.is_dir()]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), **redirection(repository, copy, compared)}


def redirection(
    repository: Repository, copy: Path, compared: Collection[str], to_working_tree: bool = False
) -> dict[str, str]:
    """`copy` comes from `repository.checkout`. `compared` has the two commits between which the
    user looks for a difference, or the one that is compared with the working tree.

    `observer/startup/bench_commit_copy.py` acts on this variable inside the launch. With
    `to_working_tree`, it only puts the checkout's code in place of an installed copy of it.
    """
    root = repository.root
    changed = listed(root, "diff", "--name-only", "--no-renames", *compared, "--")
    files = {*listed(root, "ls-files", "--recurse-submodules"), *changed}
    files.update(listed(copy, "ls-files"))
    folders = {str(folder) for file in files for folder in PurePosixPath(file).parents}
    description = {
        "checkout": str(root.resolve()),
        "copy": str((root if to_working_tree else copy).resolve()),
        "tracked": sorted(files | folders),
        "changed": sorted({_importable(file, files) for file in changed}),
        "changed_files": changed,
    }
    file = copy / f".git/bench-{'working-tree' if to_working_tree else 'commit-copy'}.json"
    file.write_text(json.dumps(description))
    return {COMMIT_COPY_VARIABLE: str(file)}


def _importable(file: str, files: Collection[str]) -> str:
    """Returns the outermost package that the file is part of, or else the file."""
    packages = [str(each) for each in PurePosixPath(file).parents if f"{each}/__init__.py" in files]
    return packages[-1] if packages else file
