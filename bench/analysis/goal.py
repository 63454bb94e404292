"""Checks a run's evaluations against its goal, for early stopping and for reports."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bench.wire.events import Evaluation


@dataclass(frozen=True)
class Goal:
    metric: str
    sign: int
    """1 where higher is better, and otherwise -1."""
    target: float | None
    stop_at_target: bool
    patience: int

    @classmethod
    def of(cls, monitoring: Mapping[str, Any], scores: Mapping[str, str]) -> "Goal":
        """Reads a job's monitoring keys and its task's scores. A run with neither is SQuAD."""
        metric = monitoring.get("target_metric", "auto")
        metric = next(iter(scores), "f1") if metric == "auto" else metric
        target = monitoring.get("target_score", "none")
        sign = -1 if scores.get(metric) == "lower" else 1
        stops, patience = monitoring.get("stop_at_target", False), monitoring.get("patience", 0)
        return cls(metric, sign, None if target == "none" else target, stops, patience)

    def reached(self, evaluations: Sequence[Evaluation]) -> Evaluation | None:
        """Finds the first evaluation that meets the target."""
        if self.target is None:
            return None
        return next((e for e in evaluations if self._merit(e) >= self.sign * self.target), None)

    def best(self, evaluations: Sequence[Evaluation]) -> Evaluation | None:
        """Finds the best evaluation. A tie goes to the earliest."""
        known = [each for each in evaluations if self._merit(each) > -math.inf]
        return max(known, key=self._merit, default=None)

    def stop(self, evaluations: Sequence[Evaluation]) -> Literal["target", "patience"] | None:
        if self.stop_at_target and self.reached(evaluations):
            return "target"
        best = self.best(evaluations)
        since = sum(each.step > (best.step if best else 0) for each in evaluations)
        return "patience" if 0 < self.patience <= since else None

    def _merit(self, evaluation: Evaluation) -> float:
        value = evaluation.scores.get(self.metric, math.nan)
        return -math.inf if math.isnan(value) else self.sign * value
