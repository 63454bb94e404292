"""Derives a run's figures from another tool's log. Whatever the log does not say is None."""

from dataclasses import replace

import numpy as np

from bench.analysis import curves
from bench.analysis.cautions import cautions
from bench.analysis.curves import Curve, Curves
from bench.analysis.notes import Note
from bench.analysis.resources import resources
from bench.analysis.summary import Log, Result, Scores, Setup, Timing, Training, machine
from bench.store.events import Totals
from bench.store.read import Run

_DISAGREEMENT = 0.05
_CONFLICT = 1.25
"""A larger ratio between two speeds is more than the pauses between steps would explain."""
_NO_CURVE = Curve(np.empty(0), np.empty(0))


def analyse(run: Run) -> Result:
    record, events = run.record, run.events
    assert record.origin
    totals, given = events.totals or Totals(), record.origin.given
    workers = given.get("workers", totals.workers)
    per_step = given.get("global_batch") or totals.samples_per_step or totals.global_batch
    if not per_step and workers and totals.samples_per_rank_step:
        per_step = workers * totals.samples_per_rank_step
    timed_steps = (totals.timed_to_step or totals.steps or 0) - totals.timed_from_step
    rate = None
    if per_step and timed_steps > 0 and totals.timed_seconds and not events.damage:
        rate = per_step * timed_steps / totals.timed_seconds
    rate, checks = _checked(rate, totals, workers)
    setup = Setup(record.stack, record.job, machine=machine(record), workers=workers)
    setup = replace(setup, global_batch=totals.global_batch)
    restarts = max(record.attempt - 1, int(totals.resumed))
    used, held = resources(events), totals.peak_gpu_allocated_bytes
    unit = totals.logged_rate_unit if totals.logged_rate else None
    is_partly_timed = totals.timed_from_step or totals.timed_to_step
    return Result(
        record=record,
        path=str(run.path),
        status=run.status,
        error=events.end.error if events.end else None,
        failure=events.end.cause if events.end else None,
        setup=replace(setup, **{key: given[key] for key in given.keys() & vars(setup).keys()}),
        training=Training(
            steps=totals.steps,
            job_steps=totals.planned_steps,
            untimed_steps=record.untimed_steps,
            restarts=restarts if totals.shows_launches or totals.resumed else None,
            final_loss=totals.final_loss,
        ),
        timing=Timing(
            samples_per_second=rate,
            train_seconds=None if is_partly_timed else totals.timed_seconds,
            wall_seconds=totals.wall_seconds if record.source == "imported" else _ran_seconds(run),
        ),
        resources=replace(used, peak_gpu_allocated_bytes=held, peak_gpu_memory_bytes=held),
        scores=Scores(dict(events.quality.scores) if events.quality else None),
        log=Log(totals.logged_rate, unit, record.origin.file, record.origin.format, dict(given)),
        curves=_curves(run, totals, per_step),
        damage=events.damage,
        cautions=[*cautions(run, used), *_warnings(run, totals, rate, bool(per_step)), *checks],
    )


def _ran_seconds(run: Run) -> float | None:
    """How long the command ran by bench's own clock. An imported log has no such figure."""
    return run.events.end.t if run.events.end and run.record.source != "imported" else None


def _checked(
    rate: float | None, totals: Totals, workers: int | None
) -> tuple[float | None, list[Note]]:
    """Hold the speed, from work over time, against the rates that the log itself gives."""
    if not rate and (stated := totals.stated_speed):
        return stated, [Note.of("stated_speed")]
    if rate and totals.logged_rate_range:
        low, high = totals.logged_rate_range
        per_rank = rate / (workers or 1)
        if not any(low / _CONFLICT < each < high * _CONFLICT for each in (rate, per_rank)):
            return None, [Note.of("rates_conflict", logged=totals.logged_rate, rate=rate)]
    return rate, []


def _curves(run: Run, totals: Totals, per_step: float | None) -> Curves:
    def curve(x: list[float], y: list[float]) -> Curve:
        return Curve(np.array(x[: len(y)]), np.array(y[: len(x)]))

    series = {name: curve(each.x, each.y) for name, each in run.events.series.items()}
    steps, seconds = series.get("seconds", _NO_CURVE)
    done, memory = steps - totals.timed_from_step, series.get("gpu_memory_bytes", _NO_CURVE)
    moving = (done > 0) & (seconds > 0)
    left = (totals.planned_steps or np.nan) - steps[moving]
    samples = run.events.samples
    gpu_memory = curves.peaks(np.interp(memory.x, steps, seconds), memory.y) if len(steps) else None
    return Curves(
        samples_per_second=curves.rates(seconds[done > 0], done[done > 0] * (per_step or np.nan)),
        loss=curves.means(*series.get("loss", _NO_CURVE)),
        gpu_memory_bytes=gpu_memory,
        host_memory_bytes=curves.peaks(samples["t"], samples["largest_memory_bytes"]),
        eta_seconds=curves.peaks(seconds[moving], left * seconds[moving] / done[moving]),
        scores={
            name: thinned
            for name, each in run.events.scores.items()
            if (thinned := curves.means(*curve(each.x, each.y)))
        },
        scores_by=totals.scores_by,
    )


def _warnings(run: Run, totals: Totals, rate: float | None, has_batch: bool) -> list[Note]:
    record = run.record
    assert record.origin
    imported, seconds = record.source == "imported", totals.timed_seconds
    found = [Note.of("stored_text", text=text) for text in totals.warnings]
    found += [Note.of("log_damaged", damage=damage) for damage in run.events.damage]
    if run.status == "interrupted" and imported:
        found.append(Note.of("log_cut_off"))
    if record.attempt > 1 and imported:
        found.append(Note.of("abandoned_launches", count=record.attempt - 1))
    if (step := totals.timed_from_step) and seconds and (has_batch or not rate):
        found.append(Note.of("partly_timed", resumed=totals.resumed, seconds=seconds, step=step))
    if totals.timed_to_step and seconds:
        found.append(Note.of("end_untimed", step=totals.timed_to_step))
    logged, unit = totals.logged_rate, totals.logged_rate_unit
    if logged and rate and abs(logged / rate - 1) > _DISAGREEMENT:
        found.append(Note.of("logged_rate_off", logged=logged, unit=unit, rate=rate))
    if not has_batch and not rate and totals.steps and seconds:
        missing = "workers" if totals.samples_per_rank_step else "global_batch"
        found.append(Note.of("no_batch", key=missing, imported=imported))
    if totals.steps and not (seconds or rate or run.events.series.get("seconds")):
        found.append(Note.of("no_time"))
    ran = _ran_seconds(run)
    if seconds and ran and seconds > ran + 1:  # a log may give only whole seconds
        found.append(Note.of("longer_than_it_ran", seconds=seconds, ran=ran))
    if totals.peak_gpu_allocated_bytes:
        found.append(Note.of("tensor_memory"))
    for key, value in record.origin.given.items():
        if key not in ("label", "stack", "job"):
            found.append(Note.of("given", key=key, value=value, logged=getattr(totals, key, None)))
    return found
