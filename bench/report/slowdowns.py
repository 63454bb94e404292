"""Says why one arm is slower than another, in sentences and as JSON."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from bench import units
from bench.analysis.comparison import Comparison
from bench.analysis.costs import ArmCosts, Item, Kind
from bench.analysis.intervals import Interval
from bench.analysis.remedies import unneeded_reductions
from bench.analysis.slowdowns import Gap, Slowdown
from bench.report.plain import bounds
from bench.wire.ledger import Traffic

PHRASES: dict[Kind, str] = {
    "data": "waiting for data",
    "communication": "communication",
    "recompilation": "compiling again",
    "host": "Python and other work of the host",
    "operator": "operators that take longer on the same shapes",
    "extra_work": "more operators or larger shapes",
    "optimizer": "the optimizer's update",
    "unexplained": "unexplained",
}
_MOST_PLACES = 3
_LEAST_PLACE = 0.15
"""A place with a smaller share of its kind is left out, as are the places of so small a kind."""
_NEGLIGIBLE = 0.05
_LEAST_OPERATOR = 0.002
_NO_PROFILE = "Without a profile, only data and communication can be told apart: give --profile."


class Detail(NamedTuple):
    sentences: list[str]
    where: str | None = None


def milliseconds(seconds: float) -> str:
    """Gives two or three digits, since the parts of a step may be well below a millisecond."""
    if abs(seconds) >= 1:
        return f"{seconds:.2f} s"
    return f"{1000 * seconds:.{2 if abs(seconds) < 0.001 else 1 if abs(seconds) < 0.1 else 0}f} ms"


def with_interval(seconds: Interval) -> str:
    if seconds.low is None or seconds.high is None:
        return milliseconds(seconds.estimate)
    low, high = milliseconds(seconds.low), milliseconds(seconds.high)
    return (
        f"{milliseconds(seconds.estimate)} ({low.removesuffix(high[high.index(' ') :])} to {high})"
    )


def paragraphs(comparisons: Iterable[Comparison]) -> list[str]:
    """With several gaps, each gets only its largest reason."""
    gaps = [each.gap for each in comparisons if each.gap]
    return [line for gap in gaps for line in lines(gap)[: 1 if gaps[1:] else None]]


def lines(gap: Gap) -> list[str]:
    first, *others = gap.slowdowns
    step = milliseconds(gap.faster_seconds + gap.seconds.estimate)
    share = f", and {with_interval(first.seconds)} of that"
    if first.seconds.estimate > (1 + _NEGLIGIBLE) * gap.seconds.estimate:
        share = (
            f". It saves time in some places, and loses more in one: {with_interval(first.seconds)}"
        )
    found = [
        f"{gap.slower.label} takes {milliseconds(gap.seconds.estimate)} longer a step than "
        f"{gap.faster.label} ({step} against {milliseconds(gap.faster_seconds)}){share} is "
        f"{_text(first, gap)}"
    ]
    for part in others:
        seconds = part.seconds
        size = abs(seconds.estimate) / gap.seconds.estimate
        if part.kind == "unexplained" and size < _NEGLIGIBLE:
            continue
        if seconds.estimate > 0:
            text = _text(part, gap) if size >= _LEAST_PLACE else f"{title(part)}."
            found.append(f"Another {with_interval(seconds)} is {text}")
        else:
            low, high = (None if end is None else -end for end in (seconds.high, seconds.low))
            gain = with_interval(Interval(-seconds.estimate, low, high))
            found.append(f"It saves {gain} in {_saving(part)}.")
    for setting in _settings(gap):  # it may bear on several parts, and is said of the first
        later = [number for number, line in enumerate(found) if setting in line][1:]
        found = [x.replace(f" {setting}", "") if n in later else x for n, x in enumerate(found)]
    return [*found, *_device(gap)]


def as_data(comparison: Comparison | None) -> dict[str, Any]:
    gap = comparison and comparison.gap
    return {
        "slower": gap.slower.label if gap else None,
        "step_gap": bounds(gap.seconds, "seconds") if gap else None,
        "slowdowns": [_part_data(part, gap) for part in gap.slowdowns] if gap else [],
    }


def _part_data(part: Slowdown, gap: Gap) -> dict[str, Any]:
    seconds = part.seconds.estimate
    text = f"{gap.slower.label} saves {milliseconds(-seconds)} a step in {_saving(part)}."
    if seconds >= 0:
        text = f"{milliseconds(seconds)} a step is {_text(part, gap)}"
    where = _detail(part, gap).where if seconds > 0 else None
    return {"kind": part.kind, "text": text, "where": where, **bounds(part.seconds, "seconds")}


def title(part: Slowdown) -> str:
    if part.seconds.estimate < 0 and part.kind != "unexplained":
        return _saving(part)
    if part.causes:
        return f"waiting for rank {part.late_rank}"
    return "garbage collection" if _is_garbage(part) else PHRASES[part.kind]


def _is_garbage(part: Slowdown) -> bool:
    return part.items.get(Item("host", "garbage"), 0) > 0.8 * part.seconds.estimate > 0


def _saving(part: Slowdown) -> str:
    savings: dict[Kind, str] = {
        "operator": "operators that are quicker on the same shapes",
        "extra_work": "fewer operators or smaller shapes",
        "unexplained": "ways that are unexplained",
    }
    return savings.get(part.kind, PHRASES[part.kind])


def _text(part: Slowdown, gap: Gap) -> str:
    return " ".join([f"{title(part)}.", *_detail(part, gap).sentences])


def _detail(part: Slowdown, gap: Gap) -> Detail:
    if part.causes:
        cause = part.causes[0]
        inner = _detail(cause, gap)
        opening = f"On that rank, {milliseconds(cause.seconds.estimate)} more is {title(cause)}."
        return Detail([opening, *inner.sentences], inner.where or f"rank {part.late_rank}")
    if not gap.has_profiles:
        return Detail([_NO_PROFILE] if part.kind == "unexplained" else [])
    sentences, where = _DETAILS[part.kind](part, gap)
    if part.is_occasional:
        sentences = [*sentences, *rhythm(gap.slower)]
    elif part.kind != "unexplained" and gap.slower.rhythm.growth and not gap.faster.rhythm.growth:
        sentences = [*sentences, *rhythm(gap.slower)] if part is gap.slowdowns[0] else sentences
    if part.is_uneven and part in gap.slowdowns:
        rank = "one rank at a time" if part.late_rank is None else f"rank {part.late_rank}"
        sentences = [*sentences, f"It falls on {rank}, and the others wait."]
    return Detail(sentences, where)


def rhythm(arm: ArmCosts) -> Iterator[str]:
    found = arm.rhythm
    if found.growth:
        early, late = map(milliseconds, found.growth)
        yield f"The time grows as the run goes on, from {early} a step to {late}."
    elif found.has_slow_steps:
        which = "Some steps take"
        if found.period:
            which = f"One step in {found.period} takes"
        elif steps := found.slow_steps:
            numbers = ", ".join(map(str, steps[:4])) + (" and others" if steps[4:] else "")
            which = f"Steps {numbers} take" if steps[1:] else f"Step {numbers} takes"
        yield f"{which} {milliseconds(found.slow_step_seconds)} longer than the rest."


def place(arm: ArmCosts, item: Item) -> tuple[str, str | None]:
    """Names an item in words, and gives its line or module."""
    entry = arm.example(item)
    site, line = entry.site, entry.site.line
    at = " ".join(filter(None, [line, site.code and f"`{site.code}`"])) or "no line of the script"
    if item.operator:
        name = item.operator.name + (f" on {item.operator.shapes}" if item.operator.shapes else "")
        module = f" in module {site.module}" if site.module else ""
        where = site.module.partition(" (")[0] if site.module else line
        where = line if where and where.isdecimal() else where
        return f"{name}{module}" + (f" at {line}" if line else ""), where
    match item.topic:
        case "garbage":
            if call := arm.setup.calls.get("collect"):
                return f"garbage collection by gc.collect() at {call.site.line}", call.site.line
            return "garbage collection that Python starts by itself", None
        case "launching":
            return "calling the model's operators" + _while_idle(arm), None
        case "reading":
            return f"reading values from tensors at {at}", line
        case "thread":
            return f"waiting for Python's lock, which another thread holds at {at}", line
        case "stacks":
            call = arm.setup.calls.get("anomaly")
            if not call or not call.arguments.get("mode"):
                return f"noting call stacks at {at}", line
            return f"anomaly detection, which is switched on at {call.site.line}", call.site.line
        case "recomputing":
            return f"recomputing activations in the backward pass ({line})", line
    is_telling = site.library and item.kind != "optimizer"
    return at + (f", in {site.library}" if is_telling else ""), line


def _while_idle(arm: ArmCosts) -> str:
    return " while the GPU waits" if arm.setup.has_gpu else ""


def _largest(part: Slowdown) -> list[tuple[Item, float]]:
    least = _LEAST_PLACE * part.seconds.estimate
    items = list(part.items.items())
    return [each for each in items[:_MOST_PLACES] if each[1] >= least] or items[:1]


def _places(part: Slowdown, gap: Gap) -> Detail:
    """A line that has only been reworded looks new, so the places may add up to more than their
    kind. They are then scaled down alike."""
    found = _largest(part)
    scale = min(1, part.seconds.estimate / (sum(seconds for _, seconds in found) or 1))
    largest = [(*place(gap.slower, item), scale * seconds) for item, seconds in found]
    if not largest:
        return Detail([])
    if len(largest) == 1:
        share = "most" if largest[0][2] > part.seconds.estimate / 2 else "the largest part"
        return Detail([f"{share.capitalize()} of it is {largest[0][0]}."], largest[0][1])
    listed = "; ".join(f"{milliseconds(seconds)} is {text}" for text, _, seconds in largest)
    return Detail([f"{listed}."], largest[0][1])


def loader_finding(arm: ArmCosts) -> Detail:
    if not (loader := arm.setup.calls.get("loader")):
        return Detail([])
    given, line = loader.arguments, loader.site.line
    workers = given.get("num_workers", 0)
    if not workers:
        return Detail([f"Its loader has no workers ({line})."], line)
    if given.get("share_between_epochs", 0) > 0.5:
        if not given.get("persistent_workers"):
            return Detail([f"Its loader's workers start again in each epoch ({line})."], line)
        return Detail([f"Its loader is slow to begin each epoch ({line})."], line)
    sentences = [f"Its loader's {units.count(workers, 'worker')} cannot keep up ({line})."]
    if makers := given.get("made_in"):
        sentences.append(f"The batches are made in {' and '.join(makers)}.")
    return Detail(sentences, line)


def _data(part: Slowdown, gap: Gap) -> Detail:
    loader, places = loader_finding(gap.slower), _places(part, gap)
    item = next(iter(part.items))
    site = gap.slower.example(item).site
    in_torch = (site.library or "").startswith("torch/utils/data")
    if loader.sentences and (in_torch or not site.line):
        return loader
    if item.topic != "loader":
        return places
    return Detail([*loader.sentences, *places.sentences], loader.where or places.where)


def traffic(collectives: dict[str, Traffic]) -> str:
    largest = sorted(collectives.items(), key=lambda each: (-each[1].bytes, each[0]))
    return (
        " and ".join(
            f"{each.count:.3g} {name.replace('_', '-')} {'call' if each.count == 1 else 'calls'} "
            f"with {units.size(each.bytes)}"
            for name, each in largest[:_MOST_PLACES]
        )
        or "no collective call"
    )


def _communication(part: Slowdown, gap: Gap) -> Detail:
    slow, fast = gap.slower, gap.faster
    ours, theirs = traffic(slow.collectives), traffic(fast.collectives)
    sentences = [f"A step has {ours}, against {theirs}."]
    if ours == theirs:
        sentences = [f"Both have {ours} in a step, but here they take longer."]
    if (early := unneeded_reductions(slow)) and not unneeded_reductions(fast):
        line = slow.setup.calls["backward"].site.line
        fault = f"It reduces the gradients after each of its {early + 1} backward passes"
        return Detail([f"{fault}, without no_sync ({line}).", *sentences], line)
    places = _places(part, gap)
    sentences += [*(places.sentences if places.where else []), *_arguments(gap, "ddp", "DDP")]
    return Detail(sentences, places.where)


def _arguments(gap: Gap, call: str, name: str) -> Iterator[str]:
    ours, theirs = (arm.setup.calls.get(call) for arm in (gap.slower, gap.faster))
    if not (ours and theirs):
        return
    keys = sorted((ours.arguments.keys() | theirs.arguments.keys()) - {"direct"})
    if keys := [key for key in keys if ours.arguments.get(key) != theirs.arguments.get(key)]:
        a, b = (", ".join(f"{k}={x.arguments.get(k)}" for k in keys) for x in (ours, theirs))
        yield f"Its {name} has {a} ({ours.site.line}), against {b}."


def _settings(gap: Gap, of_garbage: bool = False) -> Iterator[str]:
    slow, fast = gap.slower.setup, gap.faster.setup
    if slow.threads != fast.threads and not (slow.has_gpu or of_garbage):
        yield f"It computes with {units.count(slow.threads, 'thread')}, against {fast.threads}."
    for arm, own, other in ((gap.slower, slow, fast), (gap.faster, fast, slow)):
        switches = [each for each in own.switches if each not in other.switches]
        if switches := [each for each in switches if each.startswith("gc.") == of_garbage]:
            yield f"Only {arm.label} runs with {' and '.join(switches)}."


def guards(arm: ArmCosts) -> list[str]:
    return [f"The guard that fails is `{reason}`." for reason in arm.setup.failed_guards[-1:]]


def _recompilation(part: Slowdown, gap: Gap) -> Detail:
    line = gap.slower.example(next(iter(part.items))).site.line
    sentences = [f"torch.compile compiles during training, at {line}.", *guards(gap.slower)]
    return Detail(sentences, line)


def _host(part: Slowdown, gap: Gap) -> Detail:
    sentences, where = _places(part, gap)
    if _is_garbage(part):
        sentence = f"It calls gc.collect() at {where}." if where else "Python starts it by itself."
        if where and "collect" in gap.faster.setup.calls:
            sentence = f"Both call gc.collect(), but here it costs more ({where})."
        return Detail([sentence, *_settings(gap, of_garbage=True)], where)
    return Detail([*sentences, *_settings(gap)], where)


def _optimizer(part: Slowdown, gap: Gap) -> Detail:
    if arguments := list(_arguments(gap, "optimizer", "optimizer")):
        return Detail(arguments, gap.slower.setup.calls["optimizer"].site.line)
    return _host(part, gap)


def _with_backward(seconds: dict[Item, float], item: Item) -> float:
    assert item.operator
    wanted = item.operator.name, item.operator.shapes
    return sum(
        value
        for each, value in seconds.items()
        if each.operator and (each.operator.name, each.operator.shapes) == wanted
    )


def _operator(part: Slowdown, gap: Gap) -> Detail:
    item = next(iter(part.items))
    text, where = place(gap.slower, item)
    ours, theirs = (_with_backward(arm.mean.seconds, item) for arm in (gap.slower, gap.faster))
    sentences = [
        f"The largest part is {text}, which takes {milliseconds(ours)} a step against "
        f"{milliseconds(theirs)}."
    ]
    a, b = (arm.example(item).operator for arm in (gap.slower, gap.faster))
    if a and b and a.dtype != b.dtype:
        sentences.append(f"Its input is {a.dtype}, against {b.dtype}.")
    return Detail([*sentences, *_settings(gap)], where)


def _name(item: Item) -> str | None:
    return item.operator.name if item.operator else None


def _calls_in_the_model(arm: ArmCosts, name: str) -> float:
    """A loader calls operators too, such as `select` for each row."""
    least = _LEAST_OPERATOR * arm.mean.of_kind("operator")
    items = (item for item, seconds in arm.mean.seconds.items() if seconds > least)
    operators = {replace(x.operator, is_backward=False) for x in items if x.operator}
    return sum(arm.mean.calls.get(each, 0) for each in operators if each.name == name)


def _extra_work(part: Slowdown, gap: Gap) -> Detail:
    """Shapes may differ from step to step, so operators are first compared by name."""
    by_name: dict[str | None, float] = defaultdict(float)
    for item, seconds in part.items.items():
        by_name[_name(item)] += seconds
    name = max(by_name, key=by_name.__getitem__)
    named = [each for each in part.items if _name(each) == name]
    text, where = place(gap.slower, named[0])
    if not name:
        return Detail([f"Most of it is {text}."], where)
    ours, theirs = (_calls_in_the_model(arm, name) for arm in (gap.slower, gap.faster))
    is_backward = named[0].operator and named[0].operator.is_backward
    sentence = f"The largest part is {'the backward pass of ' if is_backward else ''}{text}"
    if not theirs:
        sentence += f", which takes no time in {gap.faster.label}"
    elif (lacking := named[-1].operator) and part.items[named[-1]] < 0 and lacking.shapes:
        sentence += f", where {gap.faster.label} has {lacking.shapes}"
    sentences = [f"{sentence}."]
    if theirs and ours > 1.1 * theirs:
        sentences.append(f"A step calls {name} {ours:.3g} times, against {theirs:.3g}.")
    a, b = (arm.runs[-1].efficiency.padding_share for arm in (gap.slower, gap.faster))
    if a is not None and b is not None and a > b + 0.05:
        sentences.append(f"{a:.0%} of its tokens are padding, against {b:.0%}.")
    return Detail([*sentences, *_settings(gap)], where)


def _unexplained(part: Slowdown, gap: Gap) -> Detail:
    if part.is_occasional and (gap.slower.rhythm.has_slow_steps or gap.slower.rhythm.growth):
        return Detail(["The profile did not meet what holds it up."])
    return Detail(list(_settings(gap)) if part is gap.slowdowns[0] else [])


def _device(gap: Gap) -> Iterator[str]:
    ours, theirs = gap.slower.idle_device_share, gap.faster.idle_device_share
    if ours is not None and theirs is not None:
        yield f"Its GPU waits for the host in {ours:.0%} of the time, against {theirs:.0%}."


_DETAILS: dict[Kind, Callable[[Slowdown, Gap], Detail]] = {
    "data": _data,
    "communication": _communication,
    "recompilation": _recompilation,
    "host": _host,
    "operator": _operator,
    "extra_work": _extra_work,
    "optimizer": _optimizer,
    "unexplained": _unexplained,
}
