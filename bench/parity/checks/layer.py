"""Names the first module that computes something else, and the setting behind that."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.parity import phrases
from bench.parity.evidence import Pair
from bench.parity.findings import Cause, CauseKind, Finding, real_causes
from bench.wire.as_written import BETWEEN
from bench.wire.observed import Observation

_FP32_LIMIT = 2e-5
_BF16_LIMIT = 0.015
_FP16_LIMIT = 0.004
"""TF32 has as many bits as fp16."""
_IN_ATTENTION = 1.7
"""Between its projections, attention rounds several times, and each kernel does so differently."""
_MOST_FORCED = 0.25
_EPSILON = re.compile(r"(\w+_)?eps(ilon)?")
_NO_ARITHMETIC = re.compile(
    r"drop|^p$|inplace|cache|checkpoint|time|^lr$|learning_rate|decay|version|output_|return_"
    r"|init|dtype|name|warm"
)


class Setting(NamedTuple):
    module: str
    key: str
    x: object
    y: object

    def worded(self, pair: Pair) -> str:
        return f"{self.key} is {self.y} in {pair.b.label} and {self.x} in {pair.a.label}"


def gaps(pair: Pair) -> dict[str, float] | None:
    """Returns each place's gap between the two scripts, or None if their layers were not compared.

    Each was held against the experiment's first script, which may be neither of these.
    """
    x, y = pair.x.by_layer, pair.y.by_layer
    if not (x and y and x.compared and y.compared and x.reference == y.reference):
        return None
    found = {place: abs(x.gaps.get(place, 0) - y.gaps.get(place, 0)) for place in y.gaps | x.gaps}
    return {place: gap for place, gap in found.items() if gap}


def first_gap(pair: Pair, must_persist: bool = False) -> tuple[str, float] | None:
    """A gross gap is not passed on, so unless it shows again later, it was only another way to
    divide the same arithmetic among the modules."""
    over = [(at, gap) for at, gap in (gaps(pair) or {}).items() if gap > _limit(pair, at)]
    if must_persist and all(gap > _MOST_FORCED for _, gap in over):
        return None
    return next(iter(over), None)


def other_output(pair: Pair, place: str, gap: float, kind: CauseKind = "layer") -> Cause:
    name, is_between, part = place.partition(BETWEEN)
    what = f"{phrases.module(name)} gives an output that is {phrases.apart(gap)}"
    if is_between:
        what = (
            f"what {phrases.module(name)} computes before it calls {part} is {phrases.apart(gap)}"
        )
    if kind == "precision":
        hint = "They agree in fp32, and rounding does not explain so much. Compute it in fp32."
    else:
        hint = settings_of(pair, name, is_between=bool(is_between))
    text = f"From the same input, {what} in {pair.b.label} and {pair.a.label}. {hint}"
    return Cause(kind, text, name or part or None, step=1)


def settings_of(pair: Pair, name: str, is_between: bool = False) -> str:
    differing = [*differing_settings(pair)]
    for owner in (name, *(["attention"] if is_between else []), "config"):
        if own := [each.worded(pair) for each in differing if each.module == owner]:
            whose = {"attention": "In attention,", "config": "In the configuration,"}
            return f"{whose.get(owner, 'Its')} {'; '.join(own[:3])}."
    buffers = (each for each in _related_buffers(pair) if each.module == name)
    return next((f"In it, {each.worded(pair)}." for each in buffers), "Compare its code.")


def other_loss_setting(pair: Pair) -> Cause | None:
    own = [each for each in differing_settings(pair) if each.module == "loss"]
    if not own or any(each.key == "function" for each in own):
        return None
    for each in (each for each in own if each.key != "ignore_index"):
        function = pair.x.settings["loss"]["function"]
        text = (
            f"The loss is another function of the same outputs: {function}'s {each.worded(pair)}."
        )
        return Cause("layer", text, "loss", step=1)
    return None


def constants(pair: Pair, found: Sequence[Finding]) -> Iterator[Cause]:
    """Some constants change the work by less than rounding does, but can be compared exactly."""
    if real_causes(found):
        return
    # torch's RMSNorm takes None for the type's own epsilon, which the other may have spelled out.
    numbers = (each for each in differing_settings(pair) if "None" not in (each.x, each.y))
    epsilons = (each for each in numbers if each.key == "eps" and each.module != "config")
    for each in (*epsilons, *_related_buffers(pair))[:1]:
        text = f"In {phrases.module(each.module)}, {each.worded(pair)}."
        yield Cause("layer", text, each.module or None, step=1)


def differing_settings(pair: Pair) -> Iterator[Setting]:
    for name in (name for name in pair.x.settings if name in pair.y.settings):
        x, y = _settings(pair.x, name), _settings(pair.y, name)
        for key in sorted(x.keys() & y.keys(), key=lambda key: (key == "class", key)):
            first, second = x[key], y[key]
            if isinstance(first, float) and isinstance(second, float):
                second = first if math.isclose(first, second, rel_tol=1e-6) else second
            if first != second and not _NO_ARITHMETIC.search(key):
                yield Setting(name, key, first, second)


def _settings(seen: Observation, name: str) -> dict[str, object]:
    """Each implementation of a norm has a name of its own for its epsilon."""
    own = seen.settings[name].items()
    return {"eps" if _EPSILON.fullmatch(k) and name != "config" else k: v for k, v in own}


def _related_buffers(pair: Pair) -> Iterator[Setting]:
    """Finds tables, such as RoPE's frequencies, whose values are near but beyond rounding."""
    for name, first in pair.x.buffers.items():
        second, change = pair.y.buffers.get(name), pair.x.buffer_changes.get(name, [0.0])
        if not second or second.shape != first.shape or change[0] or "float" not in first.dtype:
            continue
        values = list(zip(first.initial[2:], second.initial[2:], strict=True))
        x, y = max(values, key=lambda both: _relative(*both))
        is_near = all(p * q > 0 or p == q for p, q in values) and len(values) > 1
        if is_near and _relative(x, y) > 0.01 and min(abs(x), abs(y)) > 1e-12 and abs(x) < 1e4:
            module, _, key = name.rpartition(".")
            yield Setting(module, f"a value of the buffer {key}", f"{x:.4g}", f"{y:.4g}")


def _relative(x: float, y: float) -> float:
    return abs(x - y) / (max(abs(x), abs(y)) or 1)


def _limit(pair: Pair, place: str) -> float:
    dtypes = {pair.x.compute_dtype, pair.y.compute_dtype}
    if not (pair.x.is_rounded or pair.y.is_rounded):
        return _FP32_LIMIT
    limit = _BF16_LIMIT if "bfloat16" in dtypes else _FP16_LIMIT
    has_attention = any("attention" in seen.settings for seen in (pair.x, pair.y))
    if BETWEEN in place and (has_attention or "att" in place.lower()):
        limit *= _IN_ATTENTION
    return limit * len(dtypes)  # in two precisions, inputs and weights are rounded apart too
