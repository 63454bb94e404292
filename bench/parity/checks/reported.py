"""Compares the digests, losses and norms that a loop reports of its own steps."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bench.parity import norms
from bench.parity.checks import data, explanations, job, model, update
from bench.parity.drift import Drift, find_drift
from bench.parity.evidence import Evidence, Pair
from bench.parity.findings import Cause, Difference, Finding, Measured, different, doubt
from bench.store.schema import ProbeStep

# These change neither the probe nor any step's samples or learning rate, so they excuse nothing.
_OUTSIDE_THE_EVIDENCE = {"data.eval", "max_eval_examples", "n_best", "max_answer_length"}
_OUTSIDE_THE_EVIDENCE |= {"null_threshold", "dropout"}

# These settings change how numbers are rounded, or which dropout masks are drawn. Others, such as
# a log level, a bucket size or prefetching, change neither, and so they widen no tolerance.
_ARITHMETIC = re.compile(
    r"workers|device|precision|tf32|padding|micro_batch|sort_by_length|attention|compile"
    r"|threads|fused_optimizer|compression|\w+_dtype|skipped steps|torch|transformers|cuda"
    r"|env\.(\w*(TF32|FPMATH|_ISA|CPU_CAPABILITY|CBWR|ENABLE_INSTRUCTIONS|CORETYPE|SDPA)\w*"
    r"|CUBLAS\w*WORKSPACE\w*|TORCH_BLAS\w+|LD_PRELOAD|LD_LIBRARY_PATH)"
)


def wrong_clipping(arm: Evidence) -> Cause | None:
    if (problem := _clipping_problem(arm)) and not _replica_problem(arm):
        text = f"{arm.label} does not clip the whole gradient as the job says ({problem})."
        return Cause("clipping", text, only_explains=True)
    return None


def steps(pair: Pair, found: Sequence[Finding]) -> Iterator[Finding]:
    a, b = pair.arms
    own = [text for arm in pair.arms for text in (_clipping_problem(arm), _replica_problem(arm))]
    if any(each.key not in _OUTSIDE_THE_EVIDENCE for each in job.recipe_differences(pair)):
        # Other samples or losses follow from another recipe; listing them would bury the cause.
        yield from map(different, filter(None, own))
        return
    settings = (each.key for each in job.setting_differences(pair))
    same_arithmetic = a.processors == b.processors and not any(map(_ARITHMETIC.fullmatch, settings))
    probed = [*_probes(pair, same_arithmetic)]
    yield from (each for each in probed if not isinstance(each, Difference))
    symptoms = [each.text for each in probed if isinstance(each, Difference)]
    symptoms += [*filter(None, own), *_step_problems(pair)]
    yield from map(different, symptoms)

    first, second = a.timed[: len(b.timed)], b.timed[: len(a.timed)]
    gaps = np.abs(first["loss"] - second["loss"])
    if len(gaps := gaps[np.isfinite(gaps)]):
        yield Measured(as_written_steps=len(first), loss_drift=float(gaps.max()))
    drift, is_whole = None, _have_probes(pair) and a.completed and b.completed
    if is_whole and not symptoms and a.recipe.get("dropout") == b.recipe.get("dropout"):
        drift = find_drift(first, second, same_arithmetic and _is_all_fp32(a) and _is_all_fp32(b))
    if drift:
        yield drift
    if drift and drift.sudden:
        text = f"from step {drift.step} the {drift.quantity} differs, too suddenly to be rounding"
        symptoms.append(text)
        yield doubt("later_steps", text)
    has_own_fault = any(own) or any(data.repeated_rows(arm) for arm in pair.arms)
    if symptoms and not has_own_fault:
        cause = _explained(pair, symptoms[0], drift)
        yield replace(cause, only_explains=True, changes_the_epoch=False)


def _have_probes(pair: Pair) -> bool:
    first, second = pair.a.probes, pair.b.probes
    return bool(first and second) and first[0].seed == second[0].seed


def _probes(pair: Pair, same_arithmetic: bool) -> Iterator[Finding]:
    """Every arm has an fp32 probe first, and then one in its own precision if that is another."""
    if not _have_probes(pair):
        yield doubt("gradients", "there are no probes to compare")
        return
    first, second = pair.a.probes, pair.b.probes
    exact, own = norms.compare_probes(first[0], second[0]), None
    if not exact.problems and len(first) + len(second) > 2:
        own = norms.compare_probes(first[-1], second[-1], same_arithmetic)
    yield from map(different, (own or exact).problems)
    probed_steps = min(len(first[0].steps), len(second[0].steps))
    yield Measured(probed_steps, exact.deviation, own.deviation if own else None)


def _clipping_problem(arm: Evidence) -> str | None:
    problems = (norms.clipping_problem(probe, arm.label) for probe in arm.probes)
    return next(filter(None, problems), None)


def _replica_problem(arm: Evidence) -> str | None:
    if arm.replicas_agree is False:
        return f"after step {len(arm.timed)}, the replicas of {arm.label} have different weights"
    if any(probe.replicas_agree is False for probe in arm.probes):
        return f"after the probe, the replicas of {arm.label} have different weights"
    return None


def _is_all_fp32(arm: Evidence) -> bool:
    dtypes = {value for key, value in arm.settings.items() if key.endswith("_dtype")}
    return arm.precision == "fp32" and not arm.settings.get("tf32") and dtypes <= {"float32"}


def _step_problems(pair: Pair) -> Iterator[str]:
    a, b = pair.arms
    if len(a.initial_weights | b.initial_weights) > 1:
        yield "before step 1: the initial weights differ"
    first, second = a.timed[: len(b.timed)], b.timed[: len(a.timed)]
    other_samples = (first["digest"] != second["digest"]) | (first["samples"] != second["samples"])
    other_tokens = first["tokens"] != second["tokens"]
    other_rate = ~np.isclose(first["learning_rate"], second["learning_rate"], rtol=1e-6, atol=0)
    for index in np.flatnonzero(other_samples | other_tokens | other_rate)[:1]:
        x, y = first[index], second[index]
        problem = f"learning rate {x['learning_rate']:.6g} against {y['learning_rate']:.6g}"
        if other_samples[index]:
            problem = norms.samples_problem(x["samples"], y["samples"])
        elif other_tokens[index]:
            problem = f"tokens {x['tokens']} against {y['tokens']}"
        yield f"step {index + 1}: {problem}"
    early = any(arm.shortened or arm.stopped_early for arm in pair.arms)
    if a.completed and b.completed and not early and len(a.timed) != len(b.timed):
        yield f"steps: {len(a.timed)} against {len(b.timed)}"


def _explained(pair: Pair, symptom: str, drift: Drift | None) -> Cause:
    """Explains why two arms of one recipe disagree. `symptom` is the first disagreement."""
    a, b = pair.arms
    if len(a.initial_weights | b.initial_weights) > 1:
        return Cause(
            "initial_weights",
            f"{a.label} and {b.label} start from different weights. Check what the runner does to "
            "the model in prepare.",
        )
    if a.probes and b.probes and (cause := _in_probes(pair, symptom)):
        return cause
    for number, (x, y) in enumerate(zip(a.timed, b.timed, strict=False), 1):
        if cause := _in_samples_or_rate(pair, number, x, y, symptom):
            return cause
    if drift and drift.step == 1 and a.recipe.get("dropout"):
        return Cause(
            "train_mode",
            f"{a.label} and {b.label} agree without dropout, and differ from their first step with "
            "it. One of them probably leaves the model in eval mode.",
            step=1,
        )
    return explanations.unexplained(pair, symptom, drift.step if drift else None)


def _in_probes(pair: Pair, symptom: str) -> Cause | None:
    first, second = pair.a.probes[0], pair.b.probes[0]
    for number, (x, y) in enumerate(zip(first.steps, second.steps, strict=False), 1):
        if cause := _in_samples_or_rate(pair, number, dict(x), dict(y), symptom):
            return cause
        ours, theirs = norms.quantities(x), norms.quantities(y)
        differing = {
            name
            for name in ours
            if not math.isclose(ours[name], theirs[name], rel_tol=norms.FP32_TOLERANCE)
        }
        for arms, own, other in ((pair.arms, x, y), (pair.arms[::-1], y, x)):
            if _trained(other) and _trained(own) > _trained(other):
                return model.trains_more(*arms, sorted(_trained(own) - _trained(other)))
        if "gradient norm" in differing or _shapes_differ(x, y):
            return None if "loss" in differing else _in_the_gradient(pair, number, x, y)
        if differing == {"update norm"}:
            return update.other_update(pair, x.update_norm, y.update_norm, number)
        if differing:
            return None
    return None


def _in_the_gradient(pair: Pair, number: int, x: ProbeStep, y: ProbeStep) -> Cause | None:
    for arm, weights in ((pair.b, y.loss_weights), (pair.a, x.loss_weights)):
        if weights and max(weights) > 1.001 * min(weights):
            return Cause(
                "loss_weighting",
                f"{arm.label} weighs some micro-batches' losses "
                f"{max(weights) / (min(weights) or math.nan):.3g} times as much as others, as a "
                "mean of means does. step.loss is already divided by the whole step's count.",
                step=number,
            )
    first, second = (norms.quantities(step)["gradient norm"] for step in (x, y))
    ratio = second / (first or math.nan)
    shorter, longer, step = (pair.b, pair.a, y) if ratio < 1 else (pair.a, pair.b, x)
    # A runner that clips before the sum over ranks reports a norm that is already below the limit.
    limit = shorter.probes[0].max_grad_norm or 0
    if step.gradient_norm <= limit < max(x.gradient_norm, y.gradient_norm) and _shapes_differ(x, y):
        return Cause(
            "clipping",
            f"At probe step {number}, the gradient of {shorter.label} is already below the limit "
            "when it is measured. It is probably clipped before the all-reduce, or for each "
            "micro-batch.",
            step=number,
        )
    if number == 1 and not _shapes_differ(x, y):
        passes = [
            len(s.loss_weights) // (arm.workers or 1) for arm, s in ((pair.a, x), (pair.b, y))
        ]
        return explanations.scaled_gradient(pair, ratio, passes)
    if number == 2:
        return Cause(
            "stale_gradients",
            f"The first step agrees, but in the second {longer.label} has the same loss and a "
            "longer gradient. It probably does not clear its gradients between steps.",
            step=2,
        )
    return None


def _trained(step: ProbeStep) -> set[str]:
    return {name for name, norm in step.received_norms.items() if norm}


def _shapes_differ(x: ProbeStep, y: ProbeStep) -> bool:
    """Whether the parameters have other shares of the whole gradient."""
    names = sorted(x.received_norms.keys() & y.received_norms.keys())
    shares = ([s.received_norms[name] / (s.received_norm or 1) for name in names] for s in (x, y))
    return math.dist(*shares) > norms.RECEIVED_TOLERANCE / 10


def _in_samples_or_rate(pair: Pair, number: int, x: Any, y: Any, symptom: str) -> Cause | None:
    if x["samples"] != y["samples"]:
        return data.other_batch(pair, int(x["samples"]), int(y["samples"]), number)
    if x["digest"] != y["digest"]:
        return Cause(
            "samples",
            f"{pair.b.label} gives its model other samples than {pair.a.label} ({symptom}). Check "
            "what the runner does with step.batches.",
            step=number,
        )
    if not math.isclose(x["learning_rate"], y["learning_rate"], rel_tol=1e-6):
        return update.other_rate(pair, float(x["learning_rate"]), float(y["learning_rate"]), number)
    return None
