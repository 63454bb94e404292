"""What gpu.py measures. Each part yields all of its figures so far, after every launch."""

import dataclasses
import json
import pickle
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
from side_by_side import Contestant, Harnessed, Script, started, take_turns

from bench import plugins
from bench.analysis import intervals
from bench.analysis.probe_events import read_probe
from bench.analysis.steps import join_ranks
from bench.errors import BenchError
from bench.jobs.arms import parse_arms
from bench.jobs.load import FULL_JOB, read_job
from bench.launch.arm import Plan
from bench.launch.environment import Environment
from bench.launch.runner_arm import RunnerArm
from bench.launch.spec import LaunchSpec
from bench.planning import assets, models
from bench.planning.planner import make_plan
from bench.planning.request import Request
from bench.planning.survey import Stack, Survey
from bench.store.replay import read_events
from bench.store.schema import Probe
from bench.store.write import slug
from bench.tasks.load import load_task

Figures = dict[str, Any]

_BASELINE = "ddp"
_TRAINERS_DEFAULT_BATCH = 8
_MOST_TIMED_STEPS = 60
_TWIN_TURNS = 4
_SMALL_JOB = {"global_batch": 8, "max_length": 128, "doc_stride": 32, "max_train_examples": 200}
_SMALL_MODEL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64}
_SMALL_MODEL |= {"num_attention_heads": 2}


@dataclass(frozen=True)
class Setup:
    """What the preparation leaves for the other parts."""

    folder: Path
    plan: Plan
    stacks: dict[str, Stack]
    peak_flops_per_second: float
    untimed_steps: int
    timed_seconds: float
    """For about this long the baseline is timed. Its rivals then take the same steps."""
    twin_repeats: int

    @property
    def baseline(self) -> RunnerArm:
        return RunnerArm.among(self.plan)[0]

    @property
    def at_once(self) -> int:
        """How many launches may be alive. One that waits for its first step holds about 4 GiB of
        the GPU, and one that trains up to 35 GiB."""
        if not (gpus := self.plan.host.gpus):
            return self.plan.host.cores
        waiting = (gpus[0].memory_bytes // 2**30 - 35) // 6
        return max(1, min(1 + waiting, self.plan.host.cores // 2))

    def arm(self, stack: str = _BASELINE, **settings: Any) -> RunnerArm:
        """The baseline with another stack, or with other execution settings or options."""
        baseline, options = self.baseline, self.stacks[stack].options
        changes = {key: value for key, value in settings.items() if key not in options}
        assert changes.keys() <= set(baseline.job.execution.names())
        written = ",".join(f"{key}={str(value).lower()}" for key, value in settings.items())
        return replace(
            baseline,
            label=f"{stack}:{written}" if settings else stack,
            stack=stack,
            runner=plugins.reference("stack", stack),
            options={key: settings.get(key, default) for key, default in options.items()},
            job=baseline.job.changed("execution", **changes),
        )

    def other_stacks(self) -> list[str]:
        present = [name for name, stack in self.stacks.items() if not stack.problem]
        return [name for name in present if name != _BASELINE]

    def half_micro_batch(self) -> int:
        """The largest that divides the global batch and is at most half the baseline's."""
        job = self.baseline.job
        sizes = range(1, (job.execution.micro_batch or 1) // 2 + 1)
        return max((n for n in sizes if job.recipe.global_batch % n == 0), default=1)

    def timed_launch(self, arm: RunnerArm) -> LaunchSpec:
        steps = self.untimed_steps + _MOST_TIMED_STEPS
        launch = arm.timed_spec(self.plan, "", steps)
        return replace(launch, title=arm.label, untimed_steps=self.untimed_steps)

    def harnessed(self, part: str, launch: LaunchSpec) -> Harnessed:
        return Harnessed(launch, self.folder / part / slug(launch.title))


@dataclass(frozen=True)
class SetupFile:
    """Carries the Setup from the preparation's process to the others."""

    folder: Path

    def write(self, setup: Setup) -> None:
        (self.folder / "setup.pickle").write_bytes(pickle.dumps(setup))

    def read(self) -> Setup:
        setup: Setup = pickle.loads((self.folder / "setup.pickle").read_bytes())
        return setup


def prepare(
    file: SetupFile, model: str | None, train: str | None, rehearse: bool
) -> Iterator[Figures]:
    """Draw the weights, cut the windows, and resolve `auto` as `bench run` would."""
    file.folder.mkdir()
    draft = read_job(FULL_JOB)
    model = model or draft.checked().recipe.model
    # So many epochs that even a small file lasts for every launch.
    settings = {"model": model, "pretrained": False, "max_eval_examples": 0, "epochs": 100}
    if rehearse:
        settings |= _SMALL_JOB | {"model": str(_shrunk(model, file.folder / "model"))}
    if train or rehearse:
        settings["data.train"] = train or "synthetic:train"
    job = draft.updated(settings, "gpu.py").checked()
    load_task(job.recipe.task).check(job)
    drawing = ThreadPoolExecutor().submit(assets.prepare, job)  # both this and the survey are slow
    survey = Survey.of(Environment(), plugins.references("stack"))
    if not rehearse and not survey.gpus:
        raise BenchError("torch sees no CUDA GPU. Add --rehearse to try this on the CPU.")
    drawing.result()
    plan = make_plan(Request(parse_arms([_BASELINE]), draft, settings, 1, mode="sequential"))
    (baseline,), stacks = RunnerArm.among(plan), survey.stacks
    plan.assets(baseline.job)
    where = [plan.device, baseline.job.execution.precision]
    peak = Environment().ask("rivals:peak_flops_per_second", where, ["rivals"])
    untimed, seconds, repeats = (2, 0.2, 2) if rehearse else (6, 4.0, 3)
    file.write(Setup(file.folder, plan, stacks, peak, untimed, seconds, repeats))
    yield {
        "machine": plan.host.hardware,
        "versions": baseline.versions,
        "job": baseline.job.values(),
        "peak_flops_per_second": peak,
        "skipped_stacks": {name: stack.problem for name, stack in stacks.items() if stack.problem},
    }


def _shrunk(model: str, folder: Path) -> Path:
    """The model's own tokenizer, with a configuration of one narrow layer."""
    folder.mkdir()
    models.fetch(model, pretrained=False)
    for file in models.tokenizer_files(model):
        shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps(models.read_config(model) | _SMALL_MODEL))
    return folder


def main_job(setup: Setup) -> Iterator[Figures]:
    """The job as it is, and a plain Trainer script at its default batch and at the job's."""
    contestants: list[Contestant] = [setup.harnessed("main", setup.timed_launch(setup.baseline))]
    if problem := setup.stacks["trainer"].problem:
        yield {"skipped": {"Trainer script": problem}}
    else:
        sizes = (_TRAINERS_DEFAULT_BATCH, setup.baseline.job.execution.micro_batch)
        for size in dict.fromkeys(sizes):
            launch = setup.timed_launch(setup.arm(micro_batch=size))
            launch = replace(launch, title=f"Trainer script:micro_batch={size}")
            folder = setup.folder / "main" / slug(launch.title)
            contestants.append(Script("trainer", launch, folder))
    yield from _speeds(setup, contestants)


def setting_effects(setup: Setup) -> Iterator[Figures]:
    """One launch for each change from the job's settings. Compiling is last, since it is slow."""
    job = setup.baseline.job
    batch, execution = job.recipe.global_batch, job.execution
    sizes = [batch // passes for passes in (1, 2, 4)]
    precisions = ["bf16", "fp16", "fp32"] if _has_bf16(setup) else ["fp16", "fp32"]
    arms = [
        setup.baseline,
        *(setup.arm(micro_batch=size) for size in sizes if size != execution.micro_batch),
        setup.arm(sort_by_length=False),
        setup.arm(padding="max_length"),
        setup.arm(fused_optimizer=False),
        setup.arm(prefetch=True),
        setup.arm(attention="eager"),
        setup.arm(gradient_checkpointing=True),
        setup.arm(gradient_as_bucket_view=True),
        setup.arm(precision="fp32", tf32=True),
        *(setup.arm(precision=name) for name in precisions if name != execution.precision),
        *(setup.arm(stack) for stack in setup.other_stacks()),
        setup.arm(padding="packed", micro_batch=batch),
        setup.arm(compile=True),
        setup.arm(padding="packed", micro_batch=batch, compile=True),
    ]
    yield from _speeds(setup, [setup.harnessed("settings", setup.timed_launch(a)) for a in arms])


def _has_bf16(setup: Setup) -> bool:
    return all(gpu.bf16 for gpu in setup.plan.host.gpus)


def _speeds(setup: Setup, contestants: Sequence[Contestant]) -> Iterator[Figures]:
    """Time each alone, on the same samples and by one outside clock. The first is the baseline."""
    baseline: Figures = {}

    def measure(each: Contestant) -> Figures:
        if each is not contestants[0] and not baseline:
            raise click.ClickException("The baseline failed, so there is nothing to compare with.")
        pace = _warm_up(setup, [each])
        steps = baseline.get("steps") or _steps_for(setup.timed_seconds, pace, _MOST_TIMED_STEPS)
        (seconds,) = take_turns([each], 1, steps)
        each.finish()
        ranks = read_events(each.folder, 1).ranks
        if not baseline:
            recorded = join_ranks(ranks, setup.untimed_steps)
            # Padding and recomputation are not counted, so every contestant has the same FLOPs.
            flops = float(recorded.table["flops"][recorded.timed].sum())
            baseline.update(steps=steps, seconds=seconds, flops=flops)
        peaks = ranks[0].peaks
        assert peaks
        return {
            "timed_steps": steps,
            "samples_per_second": steps * setup.baseline.job.recipe.global_batch / seconds,
            "speed_ratio": baseline["seconds"] / seconds,
            "peak_flops_share": baseline["flops"] / seconds / setup.peak_flops_per_second,
            "peak_gpu_memory_bytes": peaks.gpu_reserved_bytes,
            "peak_gpu_allocated_bytes": peaks.gpu_allocated_bytes,
            "peak_host_memory_bytes": peaks.host_bytes,
        }

    for found in _one_by_one(setup, contestants, measure):
        yield {"launches": found}


def _warm_up(setup: Setup, contestants: Sequence[Contestant]) -> float:
    """Take the untimed steps, and give the first contestant's seconds a step in the later half."""
    later = setup.untimed_steps // 2
    take_turns(contestants, 1, setup.untimed_steps - later)
    return take_turns(contestants, 1, later)[0] / later


def _steps_for(seconds: float, step_seconds: float, most: int) -> int:
    return max(2, min(round(seconds / step_seconds), most))


def _one_by_one(
    setup: Setup, contestants: Sequence[Contestant], measure: Callable[[Contestant], Figures]
) -> Iterator[dict[str, Figures]]:
    """Start as many together as fit, and measure each while the others stand still."""
    found: dict[str, Figures] = {each.launch.title: {"not_reached": True} for each in contestants}
    yield found
    for first in range(0, len(contestants), setup.at_once):
        group = contestants[first : first + setup.at_once]
        with started(group):
            for each in group:
                try:
                    found[each.launch.title] = measure(each)
                except click.ClickException as error:
                    found[each.launch.title] = {"error": error.message}
                each.close()
                yield found


def probe_deviation(setup: Setup) -> Iterator[Figures]:
    """How far the probes of honest arms lie from the baseline's, by step and quantity."""
    precision = "bf16" if _has_bf16(setup) else "fp16"
    arms = [
        setup.baseline,
        replace(setup.baseline, label=f"{_BASELINE} again"),
        setup.arm(micro_batch=setup.half_micro_batch()),
        *(setup.arm(stack) for stack in setup.other_stacks()),
        setup.arm(attention="eager"),
    ]
    own: dict[Contestant, RunnerArm] = {}
    for arm in arms:
        # As the probe of an arm that trains in this precision, which on a CPU the job does not.
        arm = replace(arm, job=arm.job.changed("execution", precision=precision))
        launch = arm.probe_spec(setup.plan, precision)
        own[setup.harnessed("probe", replace(launch, title=arm.label))] = arm
    reference: list[Probe] = []

    def measure(each: Contestant) -> Figures:
        each.train(each.launch.last_step)
        each.finish()
        probe = read_probe(each.folder, each.launch.config)
        if own[each].label == _BASELINE:
            reference.append(probe)
        values = _quantities(probe)
        if not reference or probe is reference[0]:
            return {"values": values}
        return {"values": values, "deviation": deviations(_quantities(reference[0]), values)}

    for found in _one_by_one(setup, list(own), measure):
        yield {"precision": precision, "launches": found}


def _quantities(probe: Probe) -> dict[str, list[float | None]]:
    """Each quantity at each step. A step that overflowed in fp16 has none."""
    return {
        name: [None if step.skipped else getattr(step, name) for step in probe.steps]
        for name in ("loss", "gradient_norm", "update_norm")
    }


def deviations(
    first: dict[str, list[float | None]], second: dict[str, list[float | None]]
) -> dict[str, list[float | None]]:
    """The difference relative to the larger value, which is what parity's tolerance limits."""
    return {
        name: [
            None if a is None or b is None else abs(a - b) / (max(abs(a), abs(b)) or 1)
            for a, b in zip(first[name], second[name], strict=True)
        ]
        for name in first
    }


def twin_ratio(setup: Setup) -> Iterator[Figures]:
    """An arm against an identical one in lockstep, so the true ratio is 1. Both must fit the GPU
    together, so they have half the job's micro-batch."""
    setup = replace(setup, plan=replace(setup.plan, mode="lockstep"))
    arm = setup.arm(micro_batch=setup.half_micro_batch())
    launch = setup.timed_launch(arm)
    pairs = [
        [setup.harnessed("twin", replace(launch, title=f"{side} {repeat + 1}")) for side in "ab"]
        for repeat in range(setup.twin_repeats)
    ]
    ratios: list[float] = []
    pairs_at_once = max(1, setup.at_once // 2)
    for first in range(0, len(pairs), pairs_at_once):
        group = pairs[first : first + pairs_at_once]
        with started([each for pair in group for each in pair]):
            for pair in group:
                pace, most = _warm_up(setup, pair), _MOST_TIMED_STEPS // _TWIN_TURNS
                steps = _steps_for(setup.timed_seconds / 2, pace, most)
                seconds, twins_seconds = take_turns(pair, _TWIN_TURNS, steps)
                for each in pair:
                    each.close()
                ratios.append(seconds / twins_seconds)
                yield {
                    "arm": arm.label,
                    "turns": _TWIN_TURNS,
                    "steps_per_turn": steps,
                    "ratios": ratios,
                    "speed_ratio": dataclasses.asdict(intervals.geometric_mean(ratios)),
                }
