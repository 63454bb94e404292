"""Checks commits out in temporary folders, and drives `git bisect` in one. The user's repository is
only ever read."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.git import git
from bench.launch.scratch import ScratchFolder

_OWN_SETTINGS = "[core]\nbare = false\nsparseCheckout = false\n[submodule]\nrecurse = false\n"
"""These override the user's settings in a temporary clone."""


class Repository:
    def __init__(self, folder: Path, advice: str = "Name one with --repo.") -> None:
        fix = f"{folder} is not in a git checkout. {advice}"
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
        with ScratchFolder() as scratch:
            self.check_out_into(folder := scratch / self.root.name, commit)
            yield folder

    def check_out_into(self, folder: Path, commit: str) -> None:
        self._clone_into(folder)
        git(folder, "checkout", "--quiet", "--detach", commit, fetches=True)

    @contextmanager
    def borrowing_clone(self) -> Iterator[Path]:
        with ScratchFolder() as scratch:
            self._clone_into(folder := scratch / self.root.name)
            yield folder

    def _clone_into(self, folder: Path) -> None:
        """Makes a repository that reads this one's objects in place, and has no files.

        `git worktree` would register it here. `git clone --shared` loses a shallow clone's commits
        that are on no branch, and the settings with which LFS and partial clones fetch files.
        """
        folder.mkdir(exist_ok=True)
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
