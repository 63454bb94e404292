"""A commit's temporary checkout, from every kind of repository."""

import shutil
import subprocess

import pytest

from bench.experiment.checkouts import GitBisect, Repository


def git(repo, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *words], cwd=repo, text=True).strip()


def commit(repo, files):
    for name, text in files.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(text)
    git(repo, "add", ".")
    git(repo, "commit", "-q", "-m", "A change")
    return git(repo, "rev-parse", "HEAD")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def plain(origin):
    return origin


def cloned(origin, *options):
    git(origin, "config", "uploadpack.allowFilter", "true")
    git(origin.parent, "clone", "-q", *options, origin.as_uri(), "clone")
    return origin.parent / "clone"


def shallow(origin):
    return cloned(origin, "--depth=4")


def partial(origin):
    return cloned(origin, "--filter=blob:none")


def sparse(origin):
    return cloned(origin, "--sparse")


def shallow_and_on_no_branch(origin):
    clone = cloned(origin, "--depth=4", "--no-tags")
    git(clone, "checkout", "-q", "--detach")
    git(clone, "branch", "-q", "-D", "main")
    git(clone, "remote", "remove", "origin")
    git(clone, "tag", "v1", "HEAD~3")
    return clone


def worktree_of_a_bare_repository(origin):
    git(cloned(origin, "--bare"), "worktree", "add", "-q", "../linked", "main")
    return origin.parent / "linked"


def submodule(origin):
    git(origin.parent, "init", "-q", "outer")
    add = "-c", "protocol.file.allow=always", "submodule", "-q", "add", origin.as_uri()
    git(origin.parent / "outer", *add)
    return origin.parent / "outer/origin"


def in_a_bisection(origin):
    git(origin, "bisect", "start", "--no-checkout", "HEAD", "HEAD~2")
    return origin


@pytest.fixture
def origin(tmp_path):
    git(tmp_path, "init", "-q", "--initial-branch=main", "origin")
    return tmp_path / "origin"


@pytest.mark.parametrize(
    "kind",
    [
        plain,
        shallow,
        partial,
        sparse,
        shallow_and_on_no_branch,
        worktree_of_a_bare_repository,
        submodule,
        in_a_bisection,
    ],
)
def test_the_repository_is_not_written_to_even_while_a_commit_is_out(origin, kind, monkeypatch):
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    commits = [commit(origin, {"lib/version": str(number)}) for number in range(6)]
    git(origin, "tag", "v1", commits[2])
    repository = Repository(kind(origin))
    before = contents(origin.parent)
    with repository.checkout(commits[3]) as folder, repository.borrowing_clone() as clone:
        assert (folder / "lib/version").read_text() == "3"
        assert git(folder, "describe", "--tags").startswith("v1-1-")
        bisection = GitBisect(repository, clone, commits[2], commits[5])
        while suspect := bisection.next_commit():
            bisection.mark(suspect, commits.index(suspect) >= 4)
        assert bisection.candidates == [commits[4]]
        assert contents(origin.parent) == before
    assert not folder.exists() and not clone.exists()


def test_the_repositorys_own_filters_apply(origin):
    git(origin, "config", "filter.loud.smudge", "tr a-z A-Z")
    first = commit(origin, {".gitattributes": "*.txt filter=loud", "a.txt": "quiet"})
    with Repository(origin).checkout(first) as folder:
        assert (folder / "a.txt").read_text() == "QUIET"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_lfs_files_come_from_the_repositorys_store(origin):
    git(origin, "lfs", "install", "--local")
    git(origin, "lfs", "track", "*.bin")
    first = commit(origin, {"weights.bin": "old"})
    commit(origin, {"weights.bin": "new"})
    before = contents(origin)
    with Repository(origin).checkout(first) as folder:
        assert (folder / "weights.bin").read_text() == "old"
        assert contents(origin) == before
