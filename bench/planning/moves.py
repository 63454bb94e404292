"""The changes of settings that `bench tune` may try, and the order in which it tries them."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench.analysis.remedies import BY_KEY
from bench.collect.machine import physical_cores
from bench.errors import BenchError
from bench.jobs.arms import JOB_PREFIX
from bench.jobs.load import FULL_JOB, parse_assignments, read_job
from bench.launch.runner_arm import RunnerArm
from bench.planning.models import read_config
from bench.store.schema import Host
from bench.store.tuning import REMEDY_OFF, Changes, Suggestion, Trial, is_doubtful, is_leaving_out
from bench.wire.architectures import packing_obstacle

_USUALLY_BEST = ["padding", "micro_batch", "threads", "scheduling", "sort_by_length"]
_USUALLY_BEST += ["fused_optimizer", "attention", "gradient_checkpointing"]
"""The keys for which the built-in job's value is the first thing to try."""
_WORTH_ANOTHER_TRY = 0.85
"""A move that was slower than this is not tried again after other settings have changed."""
_MOST_COMBINATIONS = 256

Choice = Sequence[Changes]
"""The alternatives of one --vary. Each gives a value to every key that it links."""
Variations = Sequence[Choice]


@dataclass(frozen=True)
class Move:
    changes: Changes
    alone: bool = False
    """It gets a heat of its own, since it may change much or take long to start."""
    last: bool = False


def parse_variations(texts: Sequence[str]) -> list[list[Changes]]:
    """Reads KEY=A,B,C, and KEY:OTHER=A:X,B:Y for keys whose values belong together."""
    found: dict[tuple[str, ...], list[Changes]] = {}
    for text in texts:
        ((name, values),) = parse_assignments([text], "--vary", "KEY=A,B,C").items()
        keys = tuple(key.strip() for key in name.split(":"))
        if len(set(keys)) < len(keys):
            raise BenchError(f"--vary {text} names a key twice. Link different keys.")
        choice = found.setdefault(keys, [])
        for part in values.split(","):
            own = [value.strip() for value in (part.split(":") if keys[1:] else [part])]
            if not all((*own, *keys)) or set(text) & {'"', "'"}:
                raise BenchError(
                    f"--vary {text}: write KEY=A,B,C, with no quotes and no empty value."
                )
            if len(own) != len(keys):
                raise BenchError(
                    f"--vary {text}: {part.strip()} needs a value for each of {len(keys)} keys, "
                    "as in --vary batch:accumulation=32:1,16:2."
                )
            if (changes := dict(zip(keys, own, strict=True))) not in choice:
                choice.append(changes)
    for key, count in Counter(key for keys in found for key in keys).items():
        if count > 1:
            raise BenchError(f"--vary links {key} in more than one way. Keep one.")
    return list(found.values())


def script_moves(variations: Variations) -> list[Move]:
    """Each change is first tried on top of the best settings so far, which combines the winners.
    Whole combinations come last, for keys that keep the work only together."""
    if (count := math.prod(map(len, variations))) > _MOST_COMBINATIONS:
        raise BenchError(
            f"--vary gives a script {count:,} combinations, and the limit is "
            f"{_MOST_COMBINATIONS}. Name fewer values, or link keys as in --vary a:b=1:4,2:2."
        )
    singles = [Move(changes) for choice in variations for changes in choice[1:]]
    product = itertools.product(*variations) if variations[1:] else ()
    wholes = [
        {key: value for changes in each for key, value in changes.items()} for each in product
    ]
    return [*singles, *(Move(changes, last=True) for changes in wholes[1:])]


def remedy_moves(suggestions: Sequence[Suggestion]) -> list[Move]:
    """The remedies for what the profile has shown are tried at once, and then each is left out,
    which shows its own gain. If they fail together, they are tried one by one."""
    sure = {each.key: next(iter(each.edits)) for each in suggestions if not each.is_a_guess}
    moves = [Move(sure, alone=True)] if len(sure) > 1 else []
    moves += [_remedy_move(key, REMEDY_OFF) for key in sure if moves]
    return moves + [_remedy_move(each.key, value) for each in suggestions for value in each.edits]


def changes_the_loader(changes: Changes) -> bool:
    return any(key in BY_KEY and BY_KEY[key].call == "loader" for key in changes)


def _remedy_move(key: str, value: str) -> Move:
    is_slow = BY_KEY[key].override(1).target == "compile_model"
    return Move({key: value}, alone=is_slow or changes_the_loader({key: value}), last=is_slow)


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
    varied = {key for choice in variations for key in choice[0]}
    together = {k: resolved[k] for k in usual_settings(usual) if k not in {*fixed, *varied}}
    own = [(k, _written(v)) for k, v in _choices(usual, host, allowed) if k not in varied]
    return [
        Move(together, alone=True),
        *(Move(changes) for choice in variations for changes in choice),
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
    moves: Sequence[Move],
    trials: Sequence[Trial],
    current: Changes,
    size: int,
    origin: Changes | None = None,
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
            if _is_known(move, trials, origin or {}, current | move.changes):
                return None
            return 3 if move.last else 1, 0
        if is_leaving_out(move.changes):
            return (0, 0) if is_doubtful(past) else None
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
    distinct: dict[frozenset[tuple[str, str]], Move] = {}
    for move in (move for move in waiting if not move.alone):
        distinct.setdefault(frozenset((current | move.changes).items()), move)
    return list(distinct.values())[:size]


def _is_known(move: Move, trials: Sequence[Trial], origin: Changes, wanted: Changes) -> bool:
    """Whether another move has already measured the settings `wanted`, which this one gives."""
    if is_leaving_out(move.changes):
        return any(x.outcome == "adopted" and x.move.keys() == move.changes.keys() for x in trials)
    return move.last and any(origin | trial.settings == wanted for trial in trials)


def _on_arm(arm: RunnerArm, job_key: str) -> str:
    return JOB_PREFIX * (job_key in arm.options) + job_key


def _written(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
