"""Checks whether two runs did the same work. docs/parity.md gives evidence and tolerances."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bench.analysis.causes import precision_cause, ranked, recipe_cause, runner_cause, runner_faults
from bench.analysis.drift import find_drift
from bench.analysis.levels import Difference, Parity, against, different, unknown, worst_of
from bench.analysis.notes import Note
from bench.analysis.probes import checks_clipping, clipping_problem, compare_probes, samples_problem
from bench.analysis.script_parity import script_parity
from bench.analysis.summary import Result, work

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


def parity_of_pairs(pairs: Iterable[tuple[Result, Result]]) -> Parity:
    """Gives the worst parity over several pairs of runs."""
    each = [parity(baseline, candidate) for baseline, candidate in pairs]
    return worst_of(each) if each else Parity((unknown(Note.of("no_pair")),))


def parity(a: Result, b: Result) -> Parity:
    if a.record.origin or b.record.origin:
        return Parity(tuple(_from_logs(a, b)))
    if not (a.record.recipe and b.record.recipe):
        return script_parity(a, b)
    recipe = list(_recipe_differences(a, b))
    settings = list(_setting_differences(a, b))
    own_faults = [*_own_faults(a), *_own_faults(b)]
    faults = [*runner_faults(b), *runner_faults(a)]
    causes = [*faults, *(recipe_cause(d.key, d.note, a, b) for d in recipe), *precision_cause(a, b)]
    if any(difference.key not in _OUTSIDE_THE_EVIDENCE for difference in recipe):
        # Other samples or losses follow from another recipe; listing them would bury the cause.
        return Parity((*recipe, *own_faults, *settings), causes=ranked(causes))

    same_arithmetic = _processors(a) == _processors(b) and not any(
        _ARITHMETIC.fullmatch(difference.key) for difference in settings
    )
    probed = _compare_probes(a, b, same_arithmetic)
    evidence = [*probed.differences, *own_faults, *_step_differences(a, b)]
    incomplete = [run.record.label for run in (a, b) if not run.completed]
    evidence += [unknown(Note.of("incomplete_run", label=label)) for label in incomplete]
    first, second = a.evidence[: len(b.evidence)], b.evidence[: len(a.evidence)]
    gaps = np.abs(first["loss"] - second["loss"])
    gaps = gaps[np.isfinite(gaps)]
    drift = None
    if not evidence and a.record.recipe.get("dropout") == b.record.recipe.get("dropout"):
        drift = find_drift(first, second, same_arithmetic and _is_all_fp32(a) and _is_all_fp32(b))
    if drift and drift.sudden:
        evidence.append(unknown(Note.of("sudden_drift", step=drift.step, quantity=drift.quantity)))
    symptoms = [d.note for d in evidence if d.level == "different" or d.note.kind == "sudden_drift"]
    if symptoms and not faults:
        causes.append(runner_cause(a, b, symptoms[0], drift))
    return replace(
        probed,
        causes=ranked(causes),
        differences=(*recipe, *evidence, *settings),
        loss_drift=float(gaps.max()) if len(gaps) else None,
        drift=drift,
    )


def _compare_probes(a: Result, b: Result, same_arithmetic: bool) -> Parity:
    """Every arm has an fp32 probe first, and then one in its own precision if that is another."""
    records, first, second = (a.record, b.record), a.record.probes, b.record.probes
    if not first or not second or first[0].seed != second[0].seed:
        return Parity((unknown(Note.of("no_probes")),))
    exact, own = compare_probes(first[0], second[0]), None
    if not exact.problems and len(first) + len(second) > 2:
        own = compare_probes(first[-1], second[-1], same_arithmetic)
    return Parity(
        tuple(map(different, (own or exact).problems)),
        exact.deviation,
        own_precision_deviation=own.deviation if own else None,
        clipping_unchecked=tuple(r.label for r in records if not checks_clipping(r.probes[0])),
    )


def _processors(run: Result) -> set[str]:
    """Names the hardware that did the arithmetic, since each kind has its own kernels."""
    hosts = run.record.hosts
    return {gpu.name for host in hosts for gpu in host.gpus} or {host.cpu for host in hosts}


def _is_all_fp32(run: Result) -> bool:
    dtypes = {value for key, value in (run.setup.conduct or {}).items() if key.endswith("_dtype")}
    in_fp32 = run.setup.precision == "fp32" and not run.record.execution.get("tf32")
    return in_fp32 and dtypes <= {"float32"}


def _from_logs(a: Result, b: Result) -> Iterator[Difference]:
    yield unknown(Note.of("only_logs"))
    first, second = a.summary(), b.summary()
    for key in ("job", "global_batch", "steps", "workers", "precision", "padding", "machine"):
        if first[key] != second[key] and None not in (first[key], second[key]):
            yield against("unknown", key, first[key], second[key])


def _changed(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    return [key for key in a if key in b and a[key] != b[key]]


def _recipe_differences(a: Result, b: Result) -> Iterator[Difference]:
    for key in _changed(work(a.record), work(b.record)):
        values = [run.record.recipe.get(key, work(run.record)[key]) for run in (a, b)]
        if values[0] != values[1]:
            yield against("different", key, *values)
        elif key not in _explained_contents(a, b):
            yield Difference("different", key, Note.of("contents", key=key, name=values[0]))


def _explained_contents(a: Result, b: Result) -> set[str]:
    """Finds data that differs only because another setting cuts it short or leaves it unread."""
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
            # A runner's option may have the name of a job key.
            **{f"option {k}" if k in record.execution else k: v for k, v in record.options.items()},
            **record.versions,
            **(run.setup.conduct or {}),
            **{f"env.{name}": value for name, value in variables.items()},
            "skipped steps": run.training.skipped_steps,
        }

    first, second = settings(a), settings(b)
    unset = {key: "unset" for key in first | second if key.startswith("env.")}
    first, second = unset | first, unset | second
    for key in _changed(first, second):
        yield against("equivalent", key, first[key], second[key])
    if a.stopped_apart_from(b):
        note = Note.of("stopped_apart", a=a.training.steps, b=b.training.steps)
        yield Difference("equivalent", "steps", note)


def _own_faults(run: Result) -> Iterator[Difference]:
    """Finds what is wrong with a run, whatever it is compared with."""
    label = run.record.label
    clipping = (clipping_problem(probe, label) for probe in run.record.probes)
    if problem := next(filter(None, clipping), None):
        yield different(problem)
    if run.training.replicas_agree is False:
        yield different(Note.of("replicas_differ", step=run.training.steps, label=label))
    elif any(probe.replicas_agree is False for probe in run.record.probes):
        yield different(Note.of("probe_replicas_differ", label=label))


def _step_differences(a: Result, b: Result) -> list[Difference]:
    starts = a.initial_weights | b.initial_weights
    problems = [Note.of("initial_weights")] if len(starts) > 1 else []
    first, second = a.evidence[: len(b.evidence)], b.evidence[: len(a.evidence)]
    other_samples = (first["digest"] != second["digest"]) | (first["samples"] != second["samples"])
    other_tokens = first["tokens"] != second["tokens"]
    other_rate = ~np.isclose(first["learning_rate"], second["learning_rate"], rtol=1e-6, atol=0)
    for index in np.flatnonzero(other_samples | other_tokens | other_rate)[:1]:
        x, y = first[index], second[index]
        if other_samples[index]:
            problem = samples_problem(x["samples"], y["samples"])
        elif other_tokens[index]:
            problem = Note.of("count", name="tokens", a=x["tokens"], b=y["tokens"])
        else:
            rates = {"a": x["learning_rate"], "b": y["learning_rate"]}
            problem = Note.of("quantity", name="learning rate", **rates)
        problems.append(Note.of("at_step", step=index + 1, problem=problem))
    early = any(run.training.shortened or run.training.stopped_by for run in (a, b))
    if a.completed and b.completed and not early and a.training.steps != b.training.steps:
        problems.append(Note.of("values", key="steps", a=a.training.steps, b=b.training.steps))
    return list(map(different, problems))
