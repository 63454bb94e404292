"""The changes of settings that `bench tune` may try, and the order in which it tries them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.collect.machine import physical_cores
from bench.errors import BenchError
from bench.jobs.arms import JOB_PREFIX
from bench.jobs.load import FULL_JOB, parse_assignments, read_job
from bench.launch.runner_arm import RunnerArm
from bench.planning.models import read_config
from bench.store.schema import Host
from bench.store.tuning import Changes, Trial
from bench.wire.architectures import packing_obstacle

_USUALLY_BEST = ["padding", "micro_batch", "threads", "scheduling", "sort_by_length"]
_USUALLY_BEST += ["fused_optimizer", "attention", "gradient_checkpointing"]
"""The keys for which the built-in job's value is the first thing to try."""
_WORTH_ANOTHER_TRY = 0.85
"""A move that was slower than this is not tried again after other settings have changed."""
_MOST_COMBINATIONS = 256

Variations = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Move:
    changes: Changes
    alone: bool = False
    """It gets a heat of its own, since it may change much or take long to start."""
    last: bool = False


def parse_variations(texts: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in texts:
        ((key, values),) = parse_assignments([text], "--vary", "KEY=A,B,C").items()
        parts = [part.strip() for part in values.split(",")]
        if not all(parts) or set(text) & {'"', "'"}:
            raise BenchError(f"--vary {text}: write KEY=A,B,C, with no quotes and no empty value.")
        found[key] = list(dict.fromkeys([*found.get(key, []), *parts]))
    return found


def combinations(variations: Variations) -> list[Move]:
    """A script's keys may only keep its work together, as batch size and accumulation do."""
    if (count := math.prod(map(len, variations.values()))) > _MOST_COMBINATIONS:
        raise BenchError(
            f"--vary gives a script {count:,} combinations, and the limit is "
            f"{_MOST_COMBINATIONS}. Name fewer values."
        )
    product = itertools.product(*variations.values())
    return [Move(dict(zip(variations, values, strict=True))) for values in product]


def settings_of(arm: RunnerArm) -> Changes:
    """Returns the arm's resolved settings, as they would be written on it."""
    values = {_on_arm(arm, key): value for key, value in arm.job.execution.values().items()}
    return {k: _written(v) for k, v in (values | arm.options | {"workers": arm.workers}).items()}


def usual_settings(arm: RunnerArm) -> Changes:
    builtin = read_job(FULL_JOB).settings
    return {_on_arm(arm, key): _written(builtin[key].value) for key in _USUALLY_BEST}


def runner_moves(
    usual: RunnerArm,
    host: Host,
    fixed: Collection[str],
    variations: Variations,
    allowed: Collection[str],
) -> list[Move]:
    """`usual` is the starting arm with `usual_settings`. A poor job gains most from those, so they
    come first, all at once."""
    resolved = settings_of(usual)
    together = {k: resolved[k] for k in usual_settings(usual) if k not in {*fixed, *variations}}
    named = [(key, value) for key, values in variations.items() for value in values]
    own = [(k, _written(v)) for k, v in _choices(usual, host, allowed) if k not in variations]
    return [
        Move(together, alone=True),
        *(Move({key: value}) for key, value in named),
        *(
            Move({key: value}, alone=slow, last=slow)
            for key, value in own
            if key not in fixed
            for slow in [(key, value) == ("compile", "true")]
        ),
    ]


def _choices(arm: RunnerArm, host: Host, allowed: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields every key with each of its values, the most promising first."""

    def of_job(key: str, *values: Any) -> list[tuple[str, Any]]:
        return [(_on_arm(arm, key), value) for value in values]

    share, usual = arm.job.recipe.global_batch // arm.workers, arm.job.execution.micro_batch or 1
    sizes = [size for size in range(1, min(share, 4096) + 1) if share % size == 0]
    sizes.sort(key=lambda size: (abs(math.log2(size / usual)), -size))
    if "precision" in allowed:
        has_bf16 = all(gpu.bf16 for gpu in host.gpus)
        yield from of_job("precision", *["bf16"] * has_bf16, *["fp16"] * bool(host.gpus), "fp32")
        yield from of_job("tf32", *[True, False] * bool(host.gpus))
    yield from of_job("micro_batch", *sizes[:5])
    if not packing_obstacle(read_config(arm.job.recipe.model), arm.job.recipe.max_length):
        yield from of_job("padding", "packed")
    yield from of_job("prefetch", True, False)
    for key, (values, needs) in arm.tunable_options.items():
        yield from ((key, value) for value in values if not needs or needs in allowed)
    most = max(1, len(physical_cores()) // arm.workers)
    yield from of_job("threads", *{most, *(2**n for n in range(most.bit_length()))})
    yield from of_job("attention", "default", "eager")
    for key in ("sort_by_length", "fused_optimizer", "gradient_checkpointing", "compile"):
        yield from of_job(key, True, False)
    yield from of_job("padding", "longest", "max_length")
    yield from of_job("micro_batch", *sizes[5:])


def next_heat(
    moves: Sequence[Move], trials: Sequence[Trial], current: Changes, size: int
) -> list[Move]:
    """`current` has all of the best settings so far. Moves that gained against older settings come
    first, then untried ones, and then those that came close before the best settings changed."""
    adopted = max((trial.heat for trial in trials if trial.outcome == "adopted"), default=0)
    too_large = [
        int(trial.move["micro_batch"])
        for trial in trials
        if trial.outcome == "out_of_memory" and list(trial.move) == ["micro_batch"]
    ]
    bound = min(too_large, default=math.inf)
    if too_large and Move({"gradient_checkpointing": "true"}) in moves:
        moves = [*moves, Move({"micro_batch": str(bound), "gradient_checkpointing": "true"})]

    def rank(move: Move) -> tuple[int, float] | None:
        if current | move.changes == current:
            return None
        samples = move.changes.get("micro_batch", "")
        if len(move.changes) == 1 and samples.isdecimal() and int(samples) >= bound:
            return None
        if not (past := [trial for trial in trials if trial.move == move.changes]):
            return 3 if move.last else 1, 0
        ratio = past[-1].speed_ratio or 0
        if past[-1].heat > adopted or move.alone or ratio < _WORTH_ANOTHER_TRY:
            return None
        if past[-1].outcome == "faster":
            return 0, -ratio
        return (2, -ratio) if past[-1].outcome == "no_gain" else None

    ranked = [(place, move) for move in moves if (place := rank(move))]
    waiting = [move for _, move in sorted(ranked, key=lambda each: each[0])]
    if waiting and waiting[0].alone:
        return waiting[:1]
    return [move for move in waiting if not move.alone][:size]


def _on_arm(arm: RunnerArm, job_key: str) -> str:
    return JOB_PREFIX * (job_key in arm.options) + job_key


def _written(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
