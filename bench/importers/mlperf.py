"""Imports the `:::MLLOG` events of MLPerf logs."""

import json
from dataclasses import dataclass, field
from typing import Any

from bench.importers import values
from bench.importers.protocol import LoggedRun, Series, is_plausible
from bench.importers.scanning import TABLE, Match, Scanner, on

_FACTS = {"global_batch_size", "number_of_ranks", "train_samples"}
_FACTS |= {f"submission_{name}" for name in ("benchmark", "org", "platform")}
# Without `samples_count`, `epoch_num` holds epochs, samples or tokens, by benchmark.
_COUNT_EPOCHS = {"gnmt", "resnet", "rnnt", "unet3d"}
_COUNTS_SAMPLES = "bert"


@dataclass
class _Launch:
    facts: dict[str, Any] = field(default_factory=dict)
    run: LoggedRun | None = None
    began: float = 0
    in_progress: bool = False
    stopped: bool = False
    seconds_by_samples: Series = field(default_factory=Series)
    seconds_by_epoch: Series = field(default_factory=Series)
    trained_samples: float | None = None
    evaluation_began: float | None = None
    evaluation_seconds: Series = field(default_factory=Series)
    """A running total, by the second at which each evaluation ended."""

    def training_seconds(self, elapsed: float) -> float:
        """Subtract only earlier evaluations: some benchmarks backdate `run_stop` before theirs."""
        return elapsed - self.evaluation_seconds.total_at(elapsed)


class MlPerf(Scanner):
    format = "MLPerf :::MLLOG"

    def start(self) -> None:
        self._launch = _Launch()

    @on(rf":::MLLOG\s*+({TABLE})")
    def _event(self, match: Match) -> None:
        try:
            event = json.loads(match[1])
            key, now = str(event["key"]).lower(), float(event["time_ms"]) / 1000
            value, metadata = event.get("value"), dict(event.get("metadata") or {})
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return
        if not is_plausible(now):
            return
        launch = self._launch
        # Some submitters log their name after the run, so only a repeated fact starts a new launch.
        again = launch.stopped and key in _FACTS - {"train_samples"} and key in launch.facts
        later = launch.run and now - launch.began > values.RANK_SKEW_SECONDS
        if again or ((launch.in_progress or later) and key in ("init_start", "run_start")):
            self.end_launch()
            launch = self._launch = _Launch()
        if key == "train_samples" and launch.in_progress:
            # Before the run, this key gives the size of the data set, or a plan.
            launch.trained_samples = _number(value)
        elif key in _FACTS:
            launch.facts[key] = value
        elif key == "run_start" and not launch.run:
            launch.began = now
            launch.run = self.add(LoggedRun("MLPerf", scores_by="second"))
        elif launch.run and not launch.stopped:
            self._in_run(launch.run, key, now, value, metadata)

    def _in_run(
        self, run: LoggedRun, key: str, now: float, value: Any, metadata: dict[str, Any]
    ) -> None:
        launch = self._launch
        launch.in_progress |= key.startswith(("eval_", "block_stop", "epoch_stop", "run_stop"))
        run.wall_seconds = values.elapsed(launch.began, now) or run.wall_seconds
        if key in ("eval_accuracy", "block_stop", "run_stop"):
            seconds = launch.training_seconds(now - launch.began)
            if samples := _number(metadata.get("samples_count")):
                launch.seconds_by_samples.add(samples, seconds)
            if key != "block_stop" and (epoch := _number(metadata.get("epoch_num"))):
                launch.seconds_by_epoch.add(epoch, seconds)
        if key == "eval_accuracy":
            scores = value if isinstance(value, dict) else {key: value}
            known = {str(name)[:60]: _number(score) for name, score in scores.items()}
            run.score(now - launch.began, {n: s for n, s in known.items() if s is not None})
        elif key == "eval_start":
            launch.evaluation_began = now
        elif key in ("eval_stop", "epoch_start", "block_start"):
            # If training starts again before an evaluation stops, the two run side by side.
            if spent := values.elapsed(launch.evaluation_began, now):
                launch.evaluation_seconds.accumulate(now - launch.began, spent)
            if key != "eval_stop" and launch.evaluation_began is not None:
                launch.evaluation_seconds.accumulate(now - launch.began, 0)
                run.warn("Evaluation ran beside training, so its time is not subtracted.")
            launch.evaluation_began = None
        elif key == "tracked_stats" and isinstance(value, dict):
            run.logged_rate = _number(value.get("throughput")) or run.logged_rate
        elif key == "run_stop":
            launch.stopped = True
            run.status = "completed" if metadata.get("status", "success") == "success" else "failed"
            if run.status == "failed":
                run.warn("The run was aborted before it reached the benchmark's target.")

    def end_launch(self) -> None:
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
        if not launch.evaluation_seconds:
            run.warn("The log does not time its evaluations, so they count as training here.")


def _progress(launch: _Launch) -> list[tuple[float, float]]:
    """List pairs of the samples trained so far and the training time until then."""
    benchmark = str(launch.facts.get("submission_benchmark"))
    epochs = list(zip(launch.seconds_by_epoch.x, launch.seconds_by_epoch.y, strict=True))
    points = list(zip(launch.seconds_by_samples.x, launch.seconds_by_samples.y, strict=True))
    if not points and benchmark in _COUNT_EPOCHS:
        size = _number(launch.facts.get("train_samples"))
        points = [(epoch * size, seconds) for epoch, seconds in epochs] if size else []
    elif not points and benchmark == _COUNTS_SAMPLES:
        # Some submitters count epochs here after all, which gives small numbers.
        points = [(count, seconds) for count, seconds in epochs if count > 1000]
        if launch.trained_samples and launch.run and (wall := launch.run.wall_seconds):
            points.append((launch.trained_samples, launch.training_seconds(wall)))
    return [point for point in points if point[0] > 0]


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and is_plausible(value) else None
