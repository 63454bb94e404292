"""What a user's command inherits from Slurm."""

import pytest

from bench.launch.process_tree import ProcessTree
from bench.launch.program import Program

JOB = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "2"}
ALLOCATION = JOB | {"SLURM_NTASKS": "8", "SLURM_NTASKS_PER_NODE": "8", "SLURM_PROCID": "0"}
STEP = ALLOCATION | {"SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("around_bench", "may_call_srun", "own", "inherited"),
    [
        (STEP, False, {}, JOB),
        (STEP, True, {}, JOB),
        (ALLOCATION, False, {}, JOB),
        (ALLOCATION, True, {}, ALLOCATION),
        (STEP, False, {"SLURM_PROCID": "3"}, JOB | {"SLURM_PROCID": "3"}),
    ],
)
def test_a_command_is_not_one_of_slurms_tasks(
    around_bench, may_call_srun, own, inherited, tmp_path, monkeypatch
):
    for name, value in around_bench.items():
        monkeypatch.setenv(name, value)
    program = Program(["sh", "-c", "env | grep ^SLURM_ > found"], tmp_path, own)
    tree = ProcessTree(program, tmp_path / "log", may_call_srun=may_call_srun)
    assert tree.wait(60) == 0
    tree.kill()
    found = dict(line.split("=", 1) for line in (tmp_path / "found").read_text().splitlines())
    assert {name: found[name] for name in found.keys() & STEP.keys()} == inherited
