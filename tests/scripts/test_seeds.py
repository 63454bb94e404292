"""The first state of a probe's generators. torch is left out, since it imports slowly."""

import os
import subprocess
import sys

import pytest

from tests.commands import ROOT

PROGRAM = """
import multiprocessing, pathlib, random, sys
sys.path.insert(0, sys.argv[1])
import bench_seeds

class Torch:
    manual_seed = staticmethod(lambda seed: print(seed, end=" "))

waiting = []
def after_import(name, function):
    if name == "torch":
        waiting.append(function)
    elif name == "random":
        function(random)

bench_seeds.install(after_import, pathlib.Path(sys.argv[2]))
exec(sys.argv[3])
waiting[0](Torch)
print(random.random(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path):
    def start(first_line="", **variables):
        arguments = [ROOT / "bench/observer/startup", tmp_path, first_line]
        return subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *arguments],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    return start


def drawn(process):
    return process.communicate()[0].split()


def test_a_rank_starts_alike_in_every_launch_and_unlike_every_other_rank(start):
    alone = drawn(start())
    assert len(alone) == 2
    assert drawn(start()) == drawn(start(RANK="0")) == alone
    spawned = "multiprocessing.current_process().name = 'SpawnProcess-1'"
    for other in (start(RANK="1"), start(LOCAL_RANK="1"), start(spawned)):
        assert not set(drawn(other)) & set(alone)


def test_a_seed_that_the_script_sets_before_it_imports_torch_wins(start):
    assert drawn(start("random.seed(1)"))[1] == "0.13436424411240122"


def test_ranks_that_cannot_be_told_apart_never_share_a_state(start):
    first = start()
    own = first.stdout.readline().split()
    assert not set(drawn(start())) & set(own)
    first.communicate()
