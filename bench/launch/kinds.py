"""Finds an arm's kind by the name of its stack."""

from bench.launch.arm import PlannedArm
from bench.launch.command_arm import CommandArm
from bench.launch.runner_arm import RunnerArm
from bench.launch.script_arm import ScriptArm

RESERVED_STACKS: dict[str, type[PlannedArm]] = {kind.noun: kind for kind in (ScriptArm, CommandArm)}
"""Every other name is that of a runner."""


def kind_of(stack: str) -> type[PlannedArm]:
    return RESERVED_STACKS.get(stack, RunnerArm)
