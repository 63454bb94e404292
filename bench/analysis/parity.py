"""Did two runs do the same work? docs/parity.md gives the evidence and the tolerances."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bench.analysis.summary import Result, work
from bench.store.schema import Probe

Level = Literal["identical", "equivalent", "unknown", "different"]
LEVELS: tuple[Level, ...] = ("identical", "equivalent", "unknown", "different")

FP32_TOLERANCE = 1e-3
SAME_LOW_PRECISION_TOLERANCE = 0.05
LOW_PRECISION_TOLERANCE = 0.35
"""Wide, because rounding moves a large model's gradient norm so far; a factor of 2 is still out."""

# These change neither the probe nor any step's samples or learning rate, so they excuse nothing.
_OUTSIDE_THE_EVIDENCE = {"data.eval", "max_eval_examples", "n_best", "max_answer_length"}
_OUTSIDE_THE_EVIDENCE |= {"null_threshold", "dropout"}


@dataclass(frozen=True)
class Difference:
    level: Level
    key: str
    """A setting's name, or `evidence` for what was measured."""
    text: str


@dataclass(frozen=True)
class Parity:
    differences: tuple[Difference, ...] = ()
    probe_deviation: float | None = None
    """The largest relative difference in the fp32 probe."""
    loss_drift: float | None = None
    """The largest difference in any step's loss. Reported, not judged."""

    @property
    def level(self) -> Level:
        return max((d.level for d in self.differences), key=LEVELS.index, default="identical")

    @property
    def texts(self) -> list[str]:
        worst_first = sorted(self.differences, key=lambda d: -LEVELS.index(d.level))
        return [difference.text for difference in worst_first]


def parity_of_pairs(pairs: Iterable[tuple[Result, Result]]) -> Parity:
    """The worst over several pairs of runs."""
    each = [parity(baseline, candidate) for baseline, candidate in pairs]
    if not each:
        return Parity((Difference("unknown", "evidence", "there is no pair of runs to compare"),))
    return Parity(
        tuple(dict.fromkeys(difference for one in each for difference in one.differences)),
        max((p.probe_deviation for p in each if p.probe_deviation is not None), default=None),
        max((p.loss_drift for p in each if p.loss_drift is not None), default=None),
    )


def parity(a: Result, b: Result) -> Parity:
    if a.record.origin or b.record.origin:
        return Parity(tuple(_from_logs(a, b)))
    recipe = list(_recipe_differences(a, b))
    settings = list(_setting_differences(a, b))
    evidence = [*_replica_differences(a), *_replica_differences(b)]
    if any(difference.key not in _OUTSIDE_THE_EVIDENCE for difference in recipe):
        # Other samples or losses follow from another recipe; listing them would bury the cause.
        return Parity((*recipe, *evidence, *settings))

    deviation = None
    probes_a, probes_b = a.record.probes, b.record.probes
    if probes_a and probes_b and probes_a[0].seed == probes_b[0].seed:
        found, deviation = compare_probes(probes_a[0], probes_b[0], FP32_TOLERANCE)
        if not found and len(probes_a) + len(probes_b) > 2:
            tolerance = LOW_PRECISION_TOLERANCE if settings else SAME_LOW_PRECISION_TOLERANCE
            found, _ = compare_probes(probes_a[-1], probes_b[-1], tolerance)
        evidence = found + evidence
    else:
        evidence.append(Difference("unknown", "evidence", "there are no probes to compare"))
    evidence += _step_differences(a, b)
    evidence += [
        Difference("unknown", "evidence", f"a run of {run.record.label} did not complete")
        for run in (a, b)
        if not run.completed
    ]
    common = min(len(a.evidence), len(b.evidence))
    gaps = np.abs(a.evidence["loss"][:common] - b.evidence["loss"][:common])
    gaps = gaps[np.isfinite(gaps)]
    drift = float(gaps.max()) if len(gaps) else None
    return Parity((*recipe, *evidence, *settings), deviation, drift)


def _from_logs(a: Result, b: Result) -> Iterator[Difference]:
    yield Difference("unknown", "evidence", "a log holds no evidence of the samples or gradients")
    for key in ("job", "global_batch", "steps", "workers", "precision", "padding", "machine"):
        first, second = getattr(a.summary, key), getattr(b.summary, key)
        if first != second and None not in (first, second):
            yield Difference("unknown", key, _against(key, first, second))


def _changed(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    return [key for key in a if key in b and a[key] != b[key]]


def _against(key: str, a: object, b: object) -> str:
    return f"{key}: {'all' if a is None else a} against {'all' if b is None else b}"


def _recipe_differences(a: Result, b: Result) -> Iterator[Difference]:
    for key in _changed(work(a.record), work(b.record)):
        values = [run.record.recipe.get(key, work(run.record)[key]) for run in (a, b)]
        if values[0] != values[1]:
            yield Difference("different", key, _against(key, *values))
        elif key not in _explained_contents(a, b):
            yield Difference("different", key, f"{key}: the contents of {values[0]} differ")


def _explained_contents(a: Result, b: Result) -> set[str]:
    """Data that differs only because another setting cuts it, or leaves it unread."""
    causes = {"max_train_examples": "data.train", "max_eval_examples": "data.eval"}
    explained = {causes[key] for key in _changed(a.record.recipe, b.record.recipe) if key in causes}
    return explained | {key for run in (a, b) for key, v in run.record.contents.items() if not v}


def _setting_differences(a: Result, b: Result) -> Iterator[Difference]:
    def settings(run: Result) -> dict[str, Any]:
        record = run.record
        variables = record.controls.get("inherited_variables", {}) | record.env
        return {
            "workers": record.workers,
            "hosts": len(record.hosts),
            "device": record.device,
            **record.execution,
            **record.options,
            **record.versions,
            **(run.summary.conduct or {}),
            **{f"env.{name}": value for name, value in variables.items()},
            "skipped steps": run.summary.skipped_steps,
        }

    first, second = settings(a), settings(b)
    unset = {key: "unset" for key in first | second if key.startswith("env.")}
    first, second = unset | first, unset | second
    for key in _changed(first, second):
        yield Difference("equivalent", key, _against(key, first[key], second[key]))
    if a.stopped_apart_from(b):
        text = f"stopped early, at step {a.summary.steps} against {b.summary.steps}"
        yield Difference("equivalent", "steps", text)


def _replica_differences(run: Result) -> Iterator[Difference]:
    label = run.record.label
    if run.summary.replicas_agree is False:
        text = f"after step {run.summary.steps}, the replicas of {label} have different weights"
        yield Difference("different", "evidence", text)
    elif any(probe.replicas_agree is False for probe in run.record.probes):
        text = f"after the probe, the replicas of {label} have different weights"
        yield Difference("different", "evidence", text)


def compare_probes(a: Probe, b: Probe, tolerance: float) -> tuple[list[Difference], float]:
    """What disagrees at the first step where anything does, and the largest deviation seen."""
    precision = a.precision if a.precision == b.precision else f"{a.precision} and {b.precision}"
    largest = 0.0
    for number, (x, y) in enumerate(zip(a.steps, b.steps, strict=False), 1):
        problems = [_samples_problem(x.samples, y.samples)] if x.digest != y.digest else []
        if not problems and (x.skipped or y.skipped):
            break  # an overflow has no gradient norm, and the arms may part ways after it
        for quantity in ("learning_rate", "loss", "gradient_norm", "update_norm"):
            first, second = getattr(x, quantity), getattr(y, quantity)
            deviation = abs(first - second) / (max(abs(first), abs(second)) or 1)
            largest = max(largest, deviation)
            if not deviation <= tolerance:
                problems.append(f"{quantity.replace('_', ' ')} {first:.6g} against {second:.6g}")
        if problems:
            where = f"probe step {number} ({precision})"
            return [Difference("different", "evidence", f"{where}: {p}") for p in problems], largest
    return [], largest


def _samples_problem(a: int, b: int) -> str:
    return f"samples {a} against {b}" if a != b else "samples differ in content"


def _step_differences(a: Result, b: Result) -> list[Difference]:
    starts = a.initial_weights | b.initial_weights
    problems = ["before step 1: the initial weights differ"] if len(starts) > 1 else []
    common = min(len(a.evidence), len(b.evidence))
    first, second = a.evidence[:common], b.evidence[:common]
    other_samples = (first["digest"] != second["digest"]) | (first["samples"] != second["samples"])
    other_tokens = first["tokens"] != second["tokens"]
    other_rate = ~np.isclose(first["learning_rate"], second["learning_rate"], rtol=1e-6, atol=0)
    for index in np.flatnonzero(other_samples | other_tokens | other_rate)[:1]:
        x, y = first[index], second[index]
        if other_samples[index]:
            problem = _samples_problem(x["samples"], y["samples"])
        elif other_tokens[index]:
            problem = f"tokens {x['tokens']} against {y['tokens']}"
        else:
            problem = f"learning rate {x['learning_rate']:.6g} against {y['learning_rate']:.6g}"
        problems.append(f"step {index + 1}: {problem}")
    whole = all(
        run.completed and not (run.summary.shortened or run.summary.stopped_by) for run in (a, b)
    )
    if whole and a.summary.steps != b.summary.steps:
        problems.append(f"steps: {a.summary.steps} against {b.summary.steps}")
    return [Difference("different", "evidence", problem) for problem in problems]
