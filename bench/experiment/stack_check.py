"""`bench stacks --check`: hold a runner against plain PyTorch in one process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from bench.analysis.probe_events import read_probe
from bench.errors import BenchError
from bench.jobs.arms import Arm
from bench.jobs.load import SMOKE_JOB, read_job
from bench.launch.arm import Plan
from bench.launch.rank_run import RankRun
from bench.launch.runner_arm import RunnerArm
from bench.launch.scratch import ScratchFolder
from bench.parity.norms import clipping_problem, compare_probes
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.store.schema import Probe
from bench.wire.messages import SaveCheckpoint
from bench.wire.rank_config import CHECKPOINT_FILES

_REFERENCE = "bench.worker.reference:Reference"
_SETTINGS = {"global_batch": 12, "micro_batch": 2, "precision": "fp32", "max_eval_examples": 0}
_SETTINGS |= {"max_grad_norm": 0.5}
_STATE_TOLERANCE = 0.01
"""Wider than the probe's: Adam makes whole steps of the rounding in gradients that are nearly 0."""


@dataclass(frozen=True)
class Finding:
    label: str
    passed: bool
    text: str


def check(arms: Sequence[Arm]) -> Iterator[Finding]:
    """Runs the parity probe on each arm, with accumulation, and saves a checkpoint at its end."""
    plan = make_plan(Request(arms, read_job(SMOKE_JOB), _SETTINGS, mode="sequential"))
    for noun in (arm.noun for arm in plan.arms if not arm.trains_the_job):
        raise BenchError(f"A {noun} is no runner, so it cannot be checked. Name a stack.")
    references: dict[str, tuple[Probe, Path]] = {}
    with ScratchFolder() as scratch:
        for number, arm in enumerate(RunnerArm.among(plan)):
            if (recipe := arm.job.recipe.model_dump_json()) not in references:
                folder = scratch / f"reference-{number}"
                references[recipe] = _run(_reference(arm), plan, folder)[0], folder
            folder = scratch / str(number)
            try:
                probe, problem = _run(arm, plan, folder)
            except BenchError as error:
                yield Finding(arm.label, False, str(error).split(" (see ")[0])
            else:
                yield _judge(arm, (probe, folder), references[recipe], problem)


def _reference(arm: RunnerArm) -> RunnerArm:
    job = arm.job.changed("execution", micro_batch=arm.job.recipe.global_batch)
    return replace(arm, runner=_REFERENCE, options={}, workers=1, job=job)


def _run(arm: RunnerArm, plan: Plan, folder: Path) -> tuple[Probe, str | None]:
    """Returns the probe, and the reason why there is no checkpoint, if there is none."""
    run, problem = RankRun(arm.probe_spec(plan, "fp32"), folder), None
    try:
        run.start(_nothing)
        run.train(run.last_step, _nothing)
        if run.status == "running":
            with run.turn(_nothing):
                problem = run.ask(SaveCheckpoint(str(folder), run.last_step), _nothing)
        run.finish(_nothing)
    finally:
        run.end("interrupted")
    if run.error:
        raise BenchError(run.error)
    return read_probe(folder, run.spec.config), problem


def _judge(
    arm: RunnerArm, ours: tuple[Probe, Path], reference: tuple[Probe, Path], problem: str | None
) -> Finding:
    agreement = compare_probes(reference[0], ours[0])
    faults = [f"against the reference, {problem}" for problem in agreement.problems]
    if clipping := clipping_problem(ours[0], arm.label):
        faults.append(clipping)
    if not ours[0].replicas_agree:
        faults.append("the ranks ended with different weights")
    saved = all((ours[1] / name).exists() for name in CHECKPOINT_FILES)
    for name in CHECKPOINT_FILES[:2] if saved and not faults else ():
        faults += _state_faults(ours[1] / name, reference[1] / name)
    if faults:
        return Finding(arm.label, False, faults[0])
    state = f"it cannot write checkpoints: {problem}" if problem else "its checkpoint is right"
    text = f"{arm.workers} ranks agree with one process within {agreement.deviation:.1e}"
    return Finding(arm.label, True, f"{text}, and {state}")


def _state_faults(path: Path, reference: Path) -> list[str]:
    ours, theirs = load_file(path), load_file(reference)
    if odd := sorted(
        {(k, v.shape) for k, v in ours.items()} ^ {(k, v.shape) for k, v in theirs.items()}
    ):
        return [f"{path.name} of its checkpoint differs from the reference's in {odd[0][0]}"]
    for kind in dict.fromkeys(key.partition("/")[2] for key in theirs):
        keys = [key for key in theirs if key.partition("/")[2] == kind]
        a, b = (np.concatenate([side[key].ravel() for key in keys]) for side in (ours, theirs))
        if not (gap := np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)) <= _STATE_TOLERANCE:
            return [f"{kind or 'the weights'} of its checkpoint: {gap:.1%} from the reference's"]
    return []


def _nothing() -> None:
    pass
