"""Checks commits out beside a repository, and drives `git bisect` there. The user's own checkout,
branches and bisection are never touched."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.errors import BenchError
from bench.launch.scratch import ScratchFolder

_REDIRECTIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
"""A git hook that calls bench sets these, and they would point git back at the user's checkout."""


def git(folder: Path, *words: str, fix: str = "", check: bool = True) -> str:
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *words]
    env = {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    except FileNotFoundError:
        raise BenchError("`bench bisect` needs git. Install it, or put it on PATH.") from None
    if check and done.returncode:
        raise BenchError(fix or f"git {words[0]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()


class Repository:
    def __init__(self, folder: Path) -> None:
        fix = f"{folder} is not in a git checkout. Name one with --repo."
        self.root = Path(git(folder, "rev-parse", "--show-toplevel", fix=fix))
        self.subfolder = Path(git(folder, "rev-parse", "--show-prefix"))
        """Where in the repository the user stands, and so where the script starts."""

    def commit(self, revision: str, flag: str) -> str:
        fix = f"{flag} {revision}: {self.root} has no such commit. Check the name, or fetch it."
        words = "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        return git(self.root, *words, fix=fix)

    def subject(self, commit: str) -> str:
        return git(self.root, "log", "-1", "--no-show-signature", "--format=%s", commit)

    def between(self, good: Sequence[str], bad: str) -> list[str]:
        """Lists `bad` and its ancestors that no good commit has, the oldest first."""
        return git(self.root, "rev-list", "--reverse", "--topo-order", bad, "--not", *good).split()

    def tracks(self, path: Path) -> bool:
        path = path.resolve()
        inside = path.is_relative_to(self.root)
        return inside and bool(git(self.root, "ls-files", "--", str(path), check=False))

    @contextmanager
    def worktree(self, commit: str, *options: str) -> Iterator[Path]:
        with ScratchFolder() as scratch:
            folder = scratch / self.root.name
            try:
                git(self.root, "worktree", "add", "--detach", *options, str(folder), commit)
                yield folder
            finally:
                git(self.root, "worktree", "remove", "--force", str(folder), check=False)


class GitBisect:
    """A bisection belongs to one worktree, so this one lives in an empty worktree of its own."""

    def __init__(self, repository: Repository, worktree: Path, good: str, bad: str) -> None:
        self._repository, self._worktree = repository, worktree
        self._good, self._bad, self._skipped = [good], bad, set[str]()
        git(worktree, "bisect", "start", "--no-checkout", bad, good)

    @property
    def candidates(self) -> list[str]:
        return self._repository.between(self._good, self._bad)

    def next_commit(self) -> str | None:
        if set(self.candidates) <= {self._bad, *self._skipped}:
            return None
        return git(self._worktree, "rev-parse", "BISECT_HEAD")

    def mark(self, commit: str, is_bad: bool | None) -> None:
        """None skips the commit."""
        if is_bad is None:
            self._skipped.add(commit)
        elif is_bad:
            self._bad = commit
        else:
            self._good.append(commit)
        word = "skip" if is_bad is None else "bad" if is_bad else "good"
        # git's exit code is 2 when only skipped commits are left, which is an answer too.
        git(self._worktree, "bisect", word, commit, check=bool(self.next_commit()))
