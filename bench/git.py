"""Runs git, without hooks and without changing the checkout that it reads."""

import os
import subprocess
from pathlib import Path

from bench.errors import BenchError

_REDIRECTIONS = (
    "GIT_DIR", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_WORK_TREE", "GIT_INDEX_FILE",
)  # fmt: skip
"""A git hook that calls bench sets these, and they would point git back at the user's checkout."""


def git(
    folder: Path,
    *words: str,
    fix: str = "",
    check: bool = True,
    stdin: str = "",
    fetches: bool = False,
) -> str:
    """Only with `fetches` may a partial clone download what it lacks, which it then stores."""
    quiet = "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor="
    env = {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}
    env["GIT_OPTIONAL_LOCKS"] = "0"  # or reading the working tree would rewrite the index
    if not fetches:
        env["GIT_NO_LAZY_FETCH"] = "1"
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *quiet, *words],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
        )
    except FileNotFoundError:
        raise BenchError("Comparing commits needs git. Install it, or put it on PATH.") from None
    if check and done.returncode:
        raise BenchError(fix or f"git {words[0]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()


def listed(folder: Path, command: str, *words: str) -> list[str]:
    """Returns the paths that a command such as `ls-files` prints."""
    return list(filter(None, git(folder, command, "-z", *words).split("\0")))


def new_python_files(root: Path) -> list[str]:
    """Those that are neither tracked, ignored nor in an environment: an uncommitted change."""
    options = "--others", "--exclude-standard", "--exclude=site-packages"
    return [
        file
        for file in listed(root, "ls-files", *options, "--", "*.py")
        if not any((root / folder / "pyvenv.cfg").exists() for folder in Path(file).parents[:-1])
    ]
