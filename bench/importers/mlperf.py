"""MLPerf's `:::MLLOG` events."""

import json
import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bench.importers import values
from bench.importers.protocol import LoggedRun, Series, is_figure
from bench.importers.scanning import TABLE, Match, Scanner, on

_FACTS = {"global_batch_size", "number_of_ranks", "train_samples"}
_FACTS |= {f"submission_{name}" for name in ("benchmark", "org", "platform")}
# Without `samples_count`, `epoch_num` holds epochs, samples or tokens, by benchmark.
_COUNT_EPOCHS = {"gnmt", "resnet", "rnnt", "unet3d"}
_COUNTS_SAMPLES = "bert"
_RANKS_APART_SECONDS = 60


@dataclass
class _Launch:
    facts: dict[str, Any] = field(default_factory=dict)
    run: LoggedRun | None = None
    began: float = 0
    under_way: bool = False
    stopped: bool = False
    by_samples: Series = field(default_factory=Series)
    by_epoch: Series = field(default_factory=Series)
    """Both hold training time."""
    trained_samples: float | None = None
    evaluation_began: float | None = None
    evaluations: Series = field(default_factory=Series)
    """Their total time, by the second at which each ended."""

    def training_seconds(self, elapsed: float) -> float:
        """Some benchmarks evaluate afterwards, and date `run_stop` back."""
        ended = bisect_right(self.evaluations.x, elapsed)
        return elapsed - (self.evaluations.y[ended - 1] if ended else 0)


class MlPerf(Scanner):
    format = "MLPerf :::MLLOG"

    def __init__(self, columns: Mapping[str, str]) -> None:
        super().__init__(columns)
        self._launch = _Launch()

    @on(rf":::MLLOG\s*+({TABLE})")
    def _event(self, match: Match) -> None:
        try:
            event = json.loads(match[1])
            key, now = str(event["key"]).lower(), float(event["time_ms"]) / 1000
            value, about = event.get("value"), dict(event.get("metadata") or {})
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return
        if not is_figure(now):
            return
        launch = self._launch
        # Some submitters log their name after the run, so only a fact told twice is the next run's.
        again = launch.stopped and key in _FACTS - {"train_samples"} and key in launch.facts
        later = launch.run and now - launch.began > _RANKS_APART_SECONDS
        if again or ((launch.under_way or later) and key in ("init_start", "run_start")):
            self._close()
            launch = self._launch = _Launch()
        if key == "train_samples" and launch.under_way:
            launch.trained_samples = _number(
                value
            )  # before the run it is the set's size, or a plan
        elif key in _FACTS:
            launch.facts[key] = value
        elif key == "run_start" and not launch.run:
            launch.began = now
            launch.run = self.add(LoggedRun("MLPerf", scores_by="second"))
        elif launch.run and not launch.stopped:
            self._in_run(launch.run, key, now, value, about)

    def finish(self) -> None:
        super().finish()
        self._close()

    def _in_run(
        self, run: LoggedRun, key: str, now: float, value: Any, about: dict[str, Any]
    ) -> None:
        launch = self._launch
        launch.under_way |= key.startswith(("eval_", "block_stop", "epoch_stop", "run_stop"))
        run.wall_seconds = values.between(launch.began, now) or run.wall_seconds
        if key in ("eval_accuracy", "block_stop", "run_stop"):
            seconds = launch.training_seconds(now - launch.began)
            launch.by_samples.add(_number(about.get("samples_count")) or math.nan, seconds)
            if key != "block_stop":
                launch.by_epoch.add(_number(about.get("epoch_num")) or math.nan, seconds)
        if key == "eval_accuracy":
            scores = value if isinstance(value, dict) else {key: value}
            known = {str(name)[:60]: _number(score) for name, score in scores.items()}
            run.score(now - launch.began, {n: s for n, s in known.items() if s is not None})
        elif key == "eval_start":
            launch.evaluation_began = now
        elif key == "eval_stop":
            if spent := values.between(launch.evaluation_began, now):
                total = launch.evaluations
                total.add(now - launch.began, spent + (total.y[-1] if total else 0))
            launch.evaluation_began = None
        elif key == "tracked_stats" and isinstance(value, dict):
            run.logged_rate = _number(value.get("throughput")) or run.logged_rate
        elif key == "run_stop":
            launch.stopped = True
            run.status = "completed" if about.get("status", "success") == "success" else "failed"
            if run.status == "failed":
                run.warn("The run was aborted before it reached the benchmark's target.")

    def _close(self) -> None:
        launch, run, facts = self._launch, self._launch.run, self._launch.facts
        if not run:
            return
        names = [str(facts.get(f"submission_{name}") or "")[:60] for name in ("org", "platform")]
        run.stack = " ".join(names).strip() or run.stack
        run.job = f"mlperf-{str(facts.get('submission_benchmark') or 'unnamed')[:60]}"
        run.workers = values.count(_number(facts.get("number_of_ranks")))
        run.global_batch = values.count(_number(facts.get("global_batch_size")))
        progress = _progress(launch)
        run.timed_seconds = progress[-1][1] if progress else None
        if launch.stopped and run.wall_seconds:
            run.timed_seconds = launch.training_seconds(run.wall_seconds)
        if progress and run.global_batch and (steps := round(progress[-1][0] / run.global_batch)):
            run.steps, run.samples_per_step = steps, progress[-1][0] / steps
            for samples, seconds in progress:
                run.seconds.add(round(samples / run.global_batch), seconds)
        else:
            run.warn("The log does not give the samples trained, so there is no speed.")
        if not launch.evaluations:
            run.warn("The log does not time its evaluations, so they count as training here.")


def _progress(launch: _Launch) -> list[tuple[float, float]]:
    """Samples trained, with the training time until then."""
    benchmark = str(launch.facts.get("submission_benchmark"))
    epochs = list(zip(launch.by_epoch.x, launch.by_epoch.y, strict=True))
    points = list(zip(launch.by_samples.x, launch.by_samples.y, strict=True))
    if not points and benchmark in _COUNT_EPOCHS:
        size = _number(launch.facts.get("train_samples"))
        points = [(epoch * size, seconds) for epoch, seconds in epochs] if size else []
    elif not points and benchmark == _COUNTS_SAMPLES:
        points = [
            (count, seconds) for count, seconds in epochs if count > 1000
        ]  # some do count epochs
        if launch.trained_samples and launch.run and launch.run.wall_seconds:
            points.append(
                (launch.trained_samples, launch.training_seconds(launch.run.wall_seconds))
            )
    return [point for point in points if point[0] > 0]


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e30 else None
