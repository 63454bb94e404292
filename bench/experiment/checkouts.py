"""Checks commits out in temporary folders, and drives `git bisect` in one. The user's repository is
only ever read."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.errors import BenchError
from bench.launch.scratch import ScratchFolder

_REDIRECTIONS = (
    "GIT_DIR", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_WORK_TREE", "GIT_INDEX_FILE",
)  # fmt: skip
"""A git hook that calls bench sets these, and they would point git back at the user's checkout."""
_OWN_SETTINGS = "[core]\nbare = false\nsparseCheckout = false\n[submodule]\nrecurse = false\n"
"""These override the user's settings in a temporary clone."""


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
    def checkout(self, commit: str) -> Iterator[Path]:
        """Yields a temporary folder with the commit's files."""
        with self.borrowing_clone() as folder:
            git(folder, "checkout", "--quiet", "--detach", commit, fetches=True)
            yield folder

    @contextmanager
    def borrowing_clone(self) -> Iterator[Path]:
        """Yields a temporary repository that reads this one's objects in place, and has no files.

        `git worktree` would register it here. `git clone --shared` loses a shallow clone's commits
        that are on no branch, and the settings with which LFS and partial clones fetch files.
        """
        with ScratchFolder() as scratch:
            (folder := scratch / self.root.name).mkdir()
            hashes = git(self.root, "rev-parse", "--show-object-format")
            git(folder, "init", "--quiet", "--template=", f"--object-format={hashes}")
            ours = folder / ".git"
            (ours / "objects/info/alternates").write_text(f"{self._git_path('objects')}\n")
            (ours / "info").mkdir(exist_ok=True)
            for name in ("shallow", "info/attributes"):
                if (theirs := self._git_path(name)).exists():
                    shutil.copyfile(theirs, ours / name)
            git(folder, "config", "include.path", str(self._git_path("config")))
            with (ours / "config").open("a") as config:
                config.write(_OWN_SETTINGS)
            # Builds ask `git describe` for their version.
            line = "--format=create %(refname) %(objectname)"
            refs = git(self.root, "for-each-ref", line, "refs/tags", "refs/replace")
            git(folder, "update-ref", "--stdin", stdin=refs and f"{refs}\n")
            yield folder

    def _git_path(self, name: str) -> Path:
        """In a linked worktree or a submodule, git's own files are not in `.git`."""
        return self.root / git(self.root, "rev-parse", "--git-path", name)


class GitBisect:
    """It keeps its state in `clone`, so that a bisection of the user's own can go on."""

    def __init__(self, repository: Repository, clone: Path, good: str, bad: str) -> None:
        self._repository, self._clone = repository, clone
        self._good, self._bad, self._skipped = [good], bad, set[str]()
        git(clone, "update-ref", "--no-deref", "HEAD", bad)
        git(clone, "bisect", "start", "--no-checkout", bad, good)

    @property
    def candidates(self) -> list[str]:
        return self._repository.between(self._good, self._bad)

    def next_commit(self) -> str | None:
        if set(self.candidates) <= {self._bad, *self._skipped}:
            return None
        return git(self._clone, "rev-parse", "BISECT_HEAD")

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
        git(self._clone, "bisect", word, commit, check=bool(self.next_commit()))
