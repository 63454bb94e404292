"""`--against REV`: turns one script into two arms, a revision's copy and the working tree."""

import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bench.errors import BenchError
from bench.experiment import commit_copy
from bench.experiment.checkouts import Repository
from bench.git import listed, new_python_files
from bench.jobs.arms import Arm, require_distinct
from bench.launch.program import Program
from bench.planning.request import Request, RunOptions

WORKING_TREE = "working-tree"
_SUBMODULE_MODE = "160000"


@contextmanager
def request_of(options: RunOptions) -> Iterator[Request]:
    """The revision's files exist until the block ends."""
    request = options.request()
    if options.against is None:
        yield request
        return
    if [arm.stack for arm in request.arms] != ["script"]:
        raise BenchError("--against runs one script at two revisions. Give exactly one --script.")
    script = request.arms[0]
    program = Program.of(script, script.settings)
    repository = Repository(program.folder, "Start bench in the repository, or drop --against.")
    commit = repository.commit(options.against, "--against")
    with repository.checkout(commit) as copy:
        named = {(program.folder / word.rpartition("=")[2]).resolve() for word in program.words}
        _complete(repository, copy, named)
        old = _in_the_copy(script, program, repository, copy, options.against)
        arms = [
            replace(arm, env={**arm.env, **commit_copy.redirection(repository, copy, [commit], to)})
            for arm, to in ((old, False), (replace(script, label=WORKING_TREE), True))
        ]
        yield replace(request, arms=require_distinct(arms))


def _complete(repository: Repository, copy: Path, named: Collection[Path]) -> None:
    """Adds the submodules, and links what git does not track, such as data. A new Python file is
    part of the change, so the copy gets it only if the command has `named` it."""
    root = repository.root
    for entry in listed(copy, "ls-files", "--stage"):
        (mode, commit, _), path = entry.partition("\t")[0].split(), entry.partition("\t")[2]
        if mode == _SUBMODULE_MODE and (root / path / ".git").exists():
            submodule = Repository(root / path)
            submodule.check_out_into(copy / path, submodule.commit(commit, "--against needs"))
            _complete(submodule, copy / path, named)
    withheld = {root / file for file in new_python_files(root)}.difference(named)
    around_withheld = {folder for file in withheld for folder in file.parents}

    def lend(path: Path) -> None:
        place = copy / path.relative_to(root)
        if path in withheld or path.name == "__pycache__" or place.is_symlink() or place.is_file():
            return
        if path.is_dir() and (path in around_withheld or place.is_dir()):
            for child in path.iterdir():
                lend(child)
        elif not place.exists() and not any(each.is_file() for each in place.parents):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(path)

    for name in listed(root, "ls-files", "--others", "--directory"):
        lend(root / name)


def _in_the_copy(
    script: Arm, program: Program, repository: Repository, copy: Path, revision: str
) -> Arm:
    """A path that leads to tracked files must lead to the copy's, and any other to its own."""
    root, cwd = repository.root.resolve(), copy / repository.subfolder
    if not cwd.is_dir():
        raise BenchError(f"{revision} has no folder {repository.subfolder}. Start bench above it.")

    def moved(word: str, is_program: bool) -> str:
        before, equals, text = word.rpartition("=")
        path = Path(os.path.normpath(program.folder.resolve() / text))
        if not text or (is_program and os.sep not in text) or not os.path.lexists(path):
            return word
        if repository.tracks(path):
            if not (own := copy / path.resolve().relative_to(root)).exists() and path.is_file():
                raise BenchError(f"{revision} has no {text}, so the command cannot run there.")
            return before + equals + str(own) if Path(text).is_absolute() else word
        # An environment's python finds its packages by its own path.
        is_out_of_reach = not path.is_relative_to(root) and text.startswith("..")
        return before + equals + str(path) if is_program or is_out_of_reach else word

    words = [moved(word, number == 0) for number, word in enumerate(program.words)]
    settings = {**script.settings, "cwd": str(cwd), "run": shlex.join(words)}
    env = {name: moved(value, is_program=False) for name, value in script.env.items()}
    return replace(script, label=revision, settings=settings, env=env)
