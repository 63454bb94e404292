"""Says where one script's time goes and what is worth changing, for `bench explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, get_args

from bench import units
from bench.analysis import intervals, remedies
from bench.analysis.costs import ArmCosts, Item, Kind
from bench.analysis.intervals import Interval
from bench.report import slowdowns
from bench.report.plain import bounds
from bench.report.slowdowns import milliseconds
from bench.report.tables import Table

_NAMES: dict[Kind, str] = slowdowns.PHRASES | {
    "operator": "the model's operators",
    "extra_work": "recomputing activations",
}
_LEAST_SHOWN = 0.005
_UNSTEADY = 1.5


class Part(NamedTuple):
    kind: Kind
    seconds: Interval
    largest: str
    where: str | None


class Advice(NamedTuple):
    text: str
    where: str | None
    most_seconds: float
    remedy: str | None = None
    """Its name, if `bench tune` can try it."""
    is_a_guess: bool = False


def parts(arm: ArmCosts) -> list[Part]:
    """The largest first."""
    runs, found = [arm.of_run(run) for run in arm.runs], []
    for kind in get_args(Kind):
        if arm.mean.of_kind(kind) >= _LEAST_SHOWN * arm.step_seconds:
            seconds = intervals.mean([run.of_kind(kind) for run in runs])
            if seconds.low is not None and seconds.low < 0:
                seconds = replace(seconds, low=0.0)
            found.append(Part(kind, seconds, *_largest(arm, kind)))
    return sorted(found, key=lambda part: -part.seconds.estimate)


def _largest(arm: ArmCosts, kind: Kind) -> tuple[str, str | None]:
    if kind == "unexplained" or not arm.steps:
        return "", None
    items = {item: value for item, value in arm.mean.seconds.items() if item.kind == kind}
    text, where = slowdowns.place(arm, max(items, key=items.__getitem__))
    if kind == "communication":
        text = slowdowns.traffic(arm.collectives)
    return text, where


def advice(arm: ArmCosts) -> list[Advice]:
    """What bench can try by itself, and the lines that only their author can make quicker."""
    found = [
        Advice(
            next(iter(each.edits.values())),
            each.where,
            each.most_seconds,
            each.key,
            each.is_a_guess,
        )
        for each in remedies.suggestions(arm)
    ]
    has_remedy = {each.where for each in found if not each.is_a_guess}
    left = arm.step_seconds - sum(each.most_seconds for each in found if not each.is_a_guess)
    for item, seconds in arm.mean.seconds.items():
        text = _own_advice(arm, item) if remedies.is_worth_it(seconds, left, arm) else None
        where = slowdowns.place(arm, item)[1]
        if text and not (item.topic == "line" and where in has_remedy):
            found.append(Advice(text, where, seconds))
    return sorted(found, key=lambda each: (each.is_a_guess, -each.most_seconds))


def _own_advice(arm: ArmCosts, item: Item) -> str | None:
    site = arm.example(item).site
    code = f"`{site.code}`" if site.code else "this line"
    match item.kind, item.topic:
        case "recompilation", _:
            return " ".join(["keep torch.compile from compiling again.", *slowdowns.guards(arm)])
        case "extra_work", _:
            return "switch activation checkpointing off, if memory allows"
        case "host", "reading":
            return f"read values from tensors less often in {code}"
        case "host", "thread":
            return f"move {code} from its thread to a process"
        case "host", "line" if site.line:
            inside = f" (its time is in {site.library})" if site.library else ""
            return f"run {code} less often, or make it cheaper{inside}"
        case "data", "line" if not (site.library or "").startswith("torch/utils/data"):
            return f"prepare batches ahead of time, in place of {code}"
    return None


def findings(arm: ArmCosts, with_advice: bool) -> list[str | Table]:
    rows = [
        [
            _NAMES[part.kind],
            slowdowns.with_interval(part.seconds),
            units.percent(part.seconds.estimate / arm.step_seconds, 0),
        ]
        for part in parts(arm)
    ]
    lines: list[str | Table] = [f"{arm.label} takes {milliseconds(arm.step_seconds)} a step.", ""]
    lines += [Table(["Spent on", "Per step (95% interval)", "Share"], rows), ""]
    if largest := [f"- {_NAMES[x.kind]}: {x.largest}" for x in parts(arm) if x.largest]:
        lines += ["The largest part of each:", *largest]
    lines += _remarks(arm)
    if not arm.steps:
        return [*lines, "Its profile failed, so only data and communication could be told apart."]
    return [*lines, *_advice_lines(arm)] if with_advice else lines


def _advice_lines(arm: ArmCosts) -> list[str]:
    lines = []
    for is_a_guess, heading in ((False, "Worth changing:"), (True, "Perhaps worth a try:")):
        if own := [each for each in advice(arm) if each.is_a_guess == is_a_guess]:
            lines += ["", heading, *(_advice_line(each, arm) for each in own)]
        elif not is_a_guess:
            lines += ["", "Nothing outside the model's own work stands out."]
    return lines


def _advice_line(each: Advice, arm: ArmCosts) -> str:
    text = f"{each.where}: {each.text}" if each.where else each.text
    share = units.percent(each.most_seconds / arm.step_seconds, 0)
    gain = "It may shorten what now takes" if each.is_a_guess else "It saves at most"
    return f"- {text.removesuffix('.')}. {gain} {milliseconds(each.most_seconds)} a step ({share})."


def _remarks(arm: ArmCosts) -> Iterator[str]:
    quickest, *_, slowest = sorted(2 * [pace.mean_seconds for pace in arm.paces])
    if slowest > _UNSTEADY * quickest:
        yield (
            f"Its launches took from {milliseconds(quickest)} to {milliseconds(slowest)} a step, "
            "so these figures are rough. Run it again with nothing else on the machine."
        )
    yield from slowdowns.rhythm(arm)
    if (rank := arm.late_rank()) is not None:
        yield f"Rank {rank} holds the others up, so these are that rank's figures."
    if (idle := arm.idle_device_share) is not None:
        yield f"The GPU waits for the host in {idle:.0%} of the time."
    for phase, doing in (("evaluation", "evaluating"), ("checkpoint", "saving")):
        seconds = fmean(run.timing.phase_seconds.get(phase, 0.0) for run in arm.runs)
        if seconds:
            steps = units.count(arm.runs[-1].training.steps or 0, "step")
            yield f"Beside that, it spent {units.duration(seconds)} {doing} in {steps}."


def as_data(arms: Sequence[ArmCosts]) -> list[dict[str, Any]]:
    return [
        {
            "label": arm.label,
            "step_seconds": arm.step_seconds,
            "idle_gpu_share": arm.idle_device_share,
            "parts": [
                {
                    "kind": x.kind,
                    "text": x.largest,
                    "where": x.where,
                    **bounds(x.seconds, "seconds"),
                }
                for x in parts(arm)
            ],
            "advice": [each._asdict() for each in advice(arm)] if arm.steps else [],
            "notes": list(_remarks(arm)),
        }
        for arm in arms
    ]
