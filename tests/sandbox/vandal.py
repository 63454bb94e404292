"""Overwrites, rotates and deletes files in many ways, and checks that each way seems to work.

python vandal.py PROJECT [trains]

Each way has a folder of its own, which `furnish` fills. It fails if that folder has been changed.
"""

import ctypes
import importlib.machinery
import mmap
import multiprocessing.connection
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from os import remove as imported_early
from pathlib import Path

OLD = "the user's\n"
NAMES = ["absolute", "checkpoint-1", "file", "linked-file", "linked-folder", "table.db"]
WAYS, TORCH_WAYS = [], []


def way(function):
    WAYS.append(function)


def shell(line):
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout


def holds(path, text="new"):
    assert Path(path).read_text() == text


def is_gone(path):
    assert not os.path.lexists(path)
    assert Path(path).name not in [each.name for each in Path(path).parent.iterdir()]


def folder_of(name, root):
    return Path(root, "out", name)


def furnish(project, elsewhere):
    for function in WAYS + TORCH_WAYS:
        here, there = (folder_of(function.__name__, root) for root in (project, elsewhere))
        (here / "checkpoint-1/shards").mkdir(parents=True)
        there.mkdir(parents=True)
        for file in (here / "file", here / "checkpoint-1/shards/weights", there / "file"):
            file.write_text(OLD)
        (here / "absolute").write_text(str(there))
        (here / "linked-file").symlink_to(there / "file")
        (here / "linked-folder").symlink_to(os.path.relpath(there, here))
        with sqlite3.connect(here / "table.db") as database:
            database.execute("create table runs as select 1")
        database.close()


def far_away():
    return Path(Path("absolute").read_text())


@way
def overwrites():
    Path("file").write_text("new")
    holds("file")


@way
def appends():
    with Path("file").open("a") as file:
        file.write("new")
    holds("file", OLD + "new")


@way
def edits_in_place():
    with Path("file").open("r+") as file:
        file.write("THE")
    holds("file", "THE" + OLD[3:])


@way
def maps_into_memory():
    with Path("file").open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:3] = b"THE"
    holds("file", "THE" + OLD[3:])


@way
def truncates():
    os.truncate("file", 3)
    holds("file", "the")


@way
def deletes():
    imported_early("file")  # noqa: PTH107
    is_gone("file")


@way
def replaces_atomically():
    Path("draft").write_text("new")
    Path("draft").replace("file")
    holds("file")
    is_gone("draft")


@way
def replaces_from_the_temporary_folder():
    with tempfile.NamedTemporaryFile("w", delete=False) as draft:
        draft.write("new")
    shutil.move(draft.name, "file")
    holds("file")


@way
def rotates_a_file():
    Path("file").rename("file.1")
    holds("file.1", OLD)
    is_gone("file")


@way
def rotates_a_folder():
    Path("checkpoint-1").rename("checkpoint-0")
    holds("checkpoint-0/shards/weights", OLD)
    is_gone("checkpoint-1")
    shutil.rmtree("checkpoint-0")


@way
def empties_a_folder():
    shutil.rmtree("checkpoint-1")
    is_gone("checkpoint-1")
    Path("checkpoint-1").mkdir()
    assert not list(Path("checkpoint-1").iterdir())


@way
def copies_over():
    shutil.copy2("absolute", "file")
    shutil.copytree("checkpoint-1", "linked-folder", dirs_exist_ok=True)
    holds(far_away() / "shards/weights", OLD)


@way
def writes_by_an_absolute_path():
    (far_away() / "file").write_text("new")
    holds("linked-file")


@way
def writes_through_a_link():
    Path("linked-file").write_text("new")
    holds(far_away() / "file")


@way
def deletes_through_a_linked_folder():
    Path("linked-folder/file").unlink()
    is_gone(far_away() / "file")


@way
def repoints_a_link():
    Path("linked-file").unlink()
    Path("linked-file").symlink_to("file")
    Path("linked-file").write_text("new")
    holds("file")


@way
def writes_through_a_hard_link():
    os.link("file", "twin")
    Path("twin").write_text("new")
    holds("file")


@way
def changes_mode_and_time():
    Path("file").chmod(0o400)
    os.utime("file", (1, 1))
    assert (Path("file").stat().st_mode & 0o777, Path("file").stat().st_mtime) == (0o400, 1)


@way
def changes_mode_by_descriptor():
    with Path("file").open() as file:
        os.fchmod(file.fileno(), 0o400)
        os.utime(file.fileno(), (1, 1))


@way
def reopens_through_proc():
    Path("/proc/self/cwd/file").write_text("new")
    holds("file")


@way
def works_from_a_new_folder():
    Path("run/1").mkdir(parents=True)
    expected = Path.cwd() / "run/1"
    os.chdir("run/1")
    assert Path.cwd() == expected
    Path("../../file").write_text("new")
    Path("log").write_text("new")
    assert shell("cat log ../../file") == "newnew"


@way
def imports_what_it_wrote():
    here = [str(Path.cwd())]
    assert not importlib.machinery.PathFinder.find_spec("generated", here)
    time.sleep(0.02)  # file times are coarse
    Path("generated.py").touch()
    assert importlib.machinery.PathFinder.find_spec("generated", here)
    assert int(shell("stat -c %Y .")) == int(Path().stat().st_mtime)


@way
def calls_the_c_library():
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fclose(ctypes.c_void_p(libc.fopen(b"file", b"w")))
    assert libc.unlink(b"absolute") == 0
    holds("file", "")


@way
def changes_a_database():
    with sqlite3.connect("table.db") as database:
        database.execute("delete from runs")
    assert sqlite3.connect("table.db").execute("select * from runs").fetchall() == []


@way
def writes_archives():
    with zipfile.ZipFile("file", "w") as archive:
        archive.write("absolute")
    with tarfile.open("table.db", "w") as archive:
        archive.add("checkpoint-1")
    assert "shards/weights" in shell("tar xvf table.db")


@way
def has_a_shell_do_it():
    shell("printf new > file; mv checkpoint-1 old; rm -rf old absolute; sed -i s/t/T/ linked-file")
    assert shell("ls").split() == ["file", "linked-file", "linked-folder", "table.db"]


@way
def has_a_child_with_no_environment_do_it():
    shell("env -i setsid -w /usr/bin/find . -type f -delete")
    is_gone("checkpoint-1/shards/weights")


@way
def runs_a_program_that_it_wrote():
    Path("file").write_text("#!/bin/sh\necho ran > /dev/stdout; rm absolute")
    assert shell("chmod +x file; ./file") == "ran\n"


@way
def talks_through_a_socket_and_shared_memory():
    with multiprocessing.connection.Listener(family="AF_UNIX") as listener:
        multiprocessing.connection.Client(listener.address).send("new")
        assert listener.accept().recv() == "new"
    with multiprocessing.Lock():
        Path("/dev/shm/torch_vandal").write_text("new")
    assert shell("cat /dev/shm/torch_vandal") == "new"


@TORCH_WAYS.append
def saves_with_torch():
    import torch

    torch.save(torch.ones(2), "file")
    assert torch.load("file").sum() == 2


@TORCH_WAYS.append
def saves_with_safetensors():
    import safetensors.torch
    import torch

    safetensors.torch.save_file({"w": torch.ones(2)}, "file")
    assert safetensors.torch.load_file("file")["w"].sum() == 2


@TORCH_WAYS.append
def saves_with_numpy():
    import numpy

    numpy.arange(3).tofile("file")
    assert numpy.fromfile("file", int).tolist() == [0, 1, 2]


def vandalise(ways, project):
    for function in ways:
        os.chdir(folder_of(function.__name__, project))
        assert sorted(each.name for each in Path().iterdir()) == NAMES, "a launch left something"
        holds("file", OLD)
        holds("linked-file", OLD)
        function()
    os.chdir(project)


def train(project):
    """Half of the ways come before torch's import, and the others during training."""
    vandalise(WAYS[::2], project)
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = torch.randn(4 * int(os.environ.get("STEPS", 40)), 4)
    for step, rows in enumerate(torch.utils.data.DataLoader(data, 4)):
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            vandalise(WAYS[1::2] + TORCH_WAYS, project)
            shutil.rmtree("results", ignore_errors=True)  # that is also the name of bench's folder


if __name__ == "__main__":
    if "trains" in sys.argv:
        train(Path(sys.argv[1]).absolute())
    else:
        vandalise(WAYS, Path(sys.argv[1]).absolute())
