"""What analysis has to tell the reader, as values. bench/report/sentences.py puts them in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

# fmt: off
Kind = Literal[
    # Cautions cast doubt on a run's measurement.
    "stored_text", "slowing_switch", "foreign_process", "throttled", "energy_mismatch",
    "gpu_unseen", "few_timed_steps", "same_packages", "samples_from_model", "samples_unknown",
    "script_resumed",
    # Warnings say what else happened to a run, or what its log lacks.
    "resumed_after_failure", "resumed_alone", "damaged", "interrupted", "synthetic", "shortened",
    "wrong_batch", "replicas_ended_apart", "skipped_steps", "no_nccl", "log_damaged", "log_cut_off",
    "abandoned_launches", "partly_timed", "logged_rate_off", "no_batch", "tensor_memory", "given",
    "script_ended", "side_work", "end_untimed", "stated_speed", "rates_conflict", "no_time",
    "longer_than_it_ran", "scored_early",
    # Disturbances make a speed ratio unsafe.
    "shared_gpu", "gpu_without_nccl", "unequal_throttling",
    # Advice says why one metric has no clear verdict.
    "early_stops", "never_in_turns", "few_experiments", "few_launches", "few_seeds", "more_seeds",
    "more_repeats", "one_repeat", "near_limit", "narrow_regression", "unlike_memory", "not_logged",
    "no_steps", "missing_figure", "missing_score",
    # Reasons explain a comparison as a whole.
    "run_failed", "run_damaged", "run_unfinished", "missing_repeats", "missing_from_new",
    "no_old_run", "loss_not_finite", "different_work", "unknown_parity", "advice", "not_judged",
    "startup_in_peak", "repeats_left_out", "experiments_left_out", "other_machine",
]
# fmt: on


@dataclass(frozen=True)
class Note:
    """A kind of observation with its figures. A figure may be another note."""

    kind: Kind
    figures: Mapping[str, Any]

    @classmethod
    def of(cls, kind: Kind, **figures: Any) -> "Note":
        return cls(kind, figures)
