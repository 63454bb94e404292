"""Gathers the evidence of analysed runs, and hands it to the judge in bench/parity."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bench.analysis.summary import Result, work
from bench.parity.evidence import Evidence
from bench.parity.findings import Parity, doubt, worst_of
from bench.parity.judge import judge, judge_alone
from bench.wire.observed import COMMIT_COPY_VARIABLE


def parity_of_pairs(pairs: Iterable[tuple[Result, Result]]) -> Parity:
    """Gives the worst parity over several pairs of runs, with the reach of the longest pair."""
    each = [parity(baseline, candidate) for baseline, candidate in pairs]
    if not each:
        return Parity.of([doubt("run", "there is no pair of runs to compare")])
    worst, longest = worst_of(each), max(each, key=lambda one: one.compared_steps)
    gaps = (
        gap
        for gap in worst.not_checked
        if gap.kind != "later_steps" or gap.is_a_doubt or gap in longest.not_checked
    )
    measured = replace(worst.measured, as_written_steps=longest.measured.as_written_steps)
    return replace(worst, not_checked=tuple(gaps), measured=measured)


def parity(a: Result, b: Result) -> Parity:
    return judge(evidence(a), evidence(b))


def own_faults(run: Result) -> Parity:
    return judge_alone(evidence(run))


def evidence(run: Result) -> Evidence:
    record, hosts = run.record, run.record.hosts
    return Evidence(
        record.label,
        record.probes,
        run.evidence,
        recipe=work(record) if record.recipe else {},
        recipe_as_typed=record.recipe,
        settings=_observed_settings(run) if record.observed else _declared_settings(run),
        arguments=_arguments(run),
        # Each kind of hardware has its own kernels.
        processors=frozenset([g.name for h in hosts for g in h.gpus] or [h.cpu for h in hosts]),
        workers=record.workers,
        global_batch=run.setup.global_batch,
        precision=run.setup.precision,
        initial_weights=run.initial_weights,
        replicas_agree=run.training.replicas_agree,
        left_in_eval_at=run.left_in_eval_at,
        completed=run.completed,
        resumed=bool(run.inherited),
        ended_by_itself=run.training.ended_by_itself,
        stopped_early=bool(run.training.stopped_by),
        shortened=run.training.shortened,
        is_from_a_log=bool(record.origin),
        summary=run.summary(),
    )


def _declared_settings(run: Result) -> dict[str, Any]:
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


def _observed_settings(run: Result) -> dict[str, Any]:
    seen = run.record.observed
    assert seen
    found: dict[str, Any] = {"workers": seen.workers}
    if seen.counts_samples is not False:
        found["micro_batch"] = seen.micro_batch or "unknown"
    if seen.as_written:
        found |= {"gradients sent in": seen.gradient_dtype or "their own type", "tf32": seen.tf32}
    return found | {
        "device": seen.device,
        **seen.versions,
        "optimizer steps counted before the first gradient": seen.blank_steps,
        "skipped steps": run.training.skipped_steps or 0,
    }


def _arguments(run: Result) -> list[str]:
    """Returns the variables, and each option that follows the script's name with its values."""
    words = shlex.split(str(run.record.options.get("run", ""))) if run.record.observed else []
    start = next((at + 1 for at, word in enumerate(words) if word.endswith((".py", ".sh"))), 1)
    options: list[str] = []
    for word in words[start:]:
        if options and options[-1].startswith("-") and not word.startswith("--"):
            word = f"{options.pop()} {word}"
        options.append(word)
    variables = {k: v for k, v in run.record.env.items() if k != COMMIT_COPY_VARIABLE}
    return [*options, *(f"{name}={value}" for name, value in variables.items())]
