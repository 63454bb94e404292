"""Puts each kind of note from bench/analysis/notes.py into words."""

from collections.abc import Callable, Iterable, Sequence

from bench import units
from bench.analysis.notes import Kind, Note

_PACKAGES_NAMED = 3
_POWER_CAP = (
    "Runs of an earlier bench also count the software power cap as throttling, although it is "
    "normal for a busy card."
)
_ADD_REPEATS = "`bench resume PATH --add-repeats {added}`"


def sentence(note: Note) -> str:
    """Words a note in full, which for a disturbance includes the remedy."""
    remedy = _REMEDIES.get(note.kind)
    return f"{statement(note)}. {_fill(remedy, note)}" if remedy else statement(note)


def statement(note: Note) -> str:
    return _fill(_WORDING[note.kind], note)


def distinct_sentences(notes: Iterable[Note]) -> list[str]:
    return list(dict.fromkeys(map(sentence, notes)))


def _fill(wording: str | Callable[..., str], note: Note) -> str:
    figures = {k: sentence(v) if isinstance(v, Note) else v for k, v in note.figures.items()}
    return wording.format(**figures) if isinstance(wording, str) else wording(**figures)


def _only_in_one(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_PACKAGES_NAMED]) + ", ..." * (len(names) > _PACKAGES_NAMED)
    return f", apart from {units.count(len(names), 'package')} in only one ({listed})"


def _repeats_left_out(stopped: int, resumed: int) -> str:
    causes = {"after the other had stopped early": stopped, "after a resume": resumed}
    return (
        f"The speed ratio leaves out {units.count(stopped + resumed, 'repeat')} in which an arm "
        f"went on alone, {' or '.join(cause for cause, count in causes.items() if count)}."
    )


def _run_unfinished(repeat: int, label: str, status: str, imported: bool) -> str:
    fix = "Wait for it." if status == "running" else "Run `bench resume`."
    return f"Repeat {repeat} of {label} is {status}. {'Import its whole log.' if imported else fix}"


# Each entry is a template for str.format, or a function that takes the note's figures by name.
_WORDING: dict[Kind, str | Callable[..., str]] = {
    # Cautions
    "stored_text": "{text}",
    "slowing_switch": "{name}={value} is set, so {effect}. That slows training: unset it before "
    "you rely on the speed.",
    "foreign_process": "Another process used the GPU during training. Run again on an idle card.",
    "throttled": lambda counts_power_cap: (
        f"The GPU was throttled during training. {_POWER_CAP} This is such a run, so it may be no "
        "fault."
        if counts_power_cap
        else "The GPU was throttled during training. Check its cooling and its power supply."
    ),
    "energy_mismatch": lambda ratio: (
        f"The GPU's energy counter gives much {'more' if ratio > 1 else 'less'} than its power "
        "readings add up to. One of the two sensors is wrong, so quote neither figure."
    ),
    "gpu_unseen": lambda sampled: (
        "The driver did not show what the command used of a GPU, so its GPU "
        f"{'memory is' if sampled else 'memory, power and energy are'} unknown. "
        "Either it used none, or its process IDs are hidden: in a container, use --pid=host."
    ),
    "few_timed_steps": lambda steps: (
        f"Speed rests on {units.count(steps, 'step')} after warm-up. Run more before relying on it."
    ),
    "same_packages": lambda a, b, extra: (
        f"{a} and {b} have the same packages at the same versions"
        f"{_only_in_one(extra) if extra else ''}. If this is meant to test an upgrade, check each "
        "arm's python=."
    ),
    "samples_from_model": lambda samples: (
        "The script uses no DataLoader, so each backward pass is counted as "
        f"{units.count(samples, 'sample')}, which is what its first layer was given in the probe."
    ),
    "samples_unknown": "The script's samples cannot be counted for sure, so speed is compared by "
    "the time per step.",
    "script_resumed": lambda file: (
        (
            f"The script read {file}, which an earlier launch wrote"
            if file
            else "The script's optimizer already had a state"
        )
        + ", so it seems to resume from a checkpoint. Switch that off, or give each launch an "
        "empty output folder."
    ),
    # Warnings
    "script_ended": "The script ended by itself after {steps:,} of the {planned:,} steps that "
    "bench would have let it take.",
    "side_work": "The script evaluated or saved between its steps. Where bench could tell that "
    "from training, the time is reported apart, and is no part of its speed.",
    "resumed_after_failure": "It was resumed from step {step:,} after a failure: {error}",
    "resumed_alone": "A repeat was resumed without the other arms to take turns with, so ratios "
    "between the arms leave it out. Add one with `bench resume --add-repeats 1`.",
    "damaged": "{damage}. Restore it from a copy, or run again.",
    "interrupted": "The run was interrupted. `bench resume` finishes it.",
    "synthetic": "The data is synthetic, so the scores only show that training works. For real "
    "questions use --job squad2-quick or squad2-roberta-large.",
    "shortened": "Runs that only measure speed stop short of the job's {steps:,} steps, and are "
    "not scored.",
    "scored_early": "A shortened run was scored after {done:,} of the job's {steps:,} steps. That "
    "is not the job's score, and no verdict uses it. A larger --budget scores the whole job.",
    "wrong_batch": "Step {step} consumed {samples} samples, not the global batch. Correct the "
    "runner.",
    "replicas_ended_apart": "The ranks ended with different weights. Check the runner's "
    "all-reduce.",
    "skipped_steps": lambda steps: (
        f"Loss scaling skipped the update of {units.count(steps, 'step')}. A few at the start are "
        "normal; if there are many, use bf16."
    ),
    "no_nccl": "This Horovod has no NCCL, so gradients went through the CPU: an unfair race. "
    "Rebuild it with `bench setup horovod --force`.",
    "log_damaged": "{damage}. Restore it from a copy.",
    "log_cut_off": "The log ends before training does, so this run is left out of comparisons.",
    "abandoned_launches": lambda count: (
        f"The log also holds {count} abandoned {'launch' if count == 1 else 'launches'} before "
        "this one. They are listed as interrupted runs, and are no part of its time."
    ),
    "partly_timed": lambda resumed, seconds, step: (
        f"{'The run was resumed' if resumed else 'The log does not time the first steps'}, so its "
        f"speed is that of the {units.duration(seconds)} after step {step:,}, and the whole "
        "training time is unknown."
    ),
    "logged_rate_off": lambda logged, unit, rate: (
        f"The logged rate is {units.number(logged)} {unit}, but the whole job did "
        f"{units.number(rate)} samples/s, from the work done over the time taken."
    ),
    "rates_conflict": lambda logged, rate: (
        f"The log says {units.number(logged)} samples/s, but its steps, times and batch give "
        f"{units.number(rate)}, so the speed is unknown. Check the batch. If the logged rate is "
        "one rank's, set workers; to ignore it, add --column samples_per_second= with no name."
    ),
    "no_time": "bench found no training time in the log. If a table has it, name it with --column.",
    "stated_speed": "The speed is the log's own mean rate. The log has too little to check it.",
    "end_untimed": "The log does not time the steps after {step:,}, so the speed leaves them out.",
    "longer_than_it_ran": lambda seconds, ran: (
        f"The log covers {units.duration(seconds)} of training, but the command ran for only "
        f"{units.duration(ran)}. Check the unit of the log's times before you trust its speed."
    ),
    "no_batch": lambda key, imported: (
        "The log does not say how many samples a step had, so there is no speed. "
        f"{'Import it again with --set' if imported else 'Give the arm'} {key}=N."
    ),
    "tensor_memory": "The log's GPU memory is what tensors held; the allocator reserved more.",
    "given": lambda key, value, logged: (
        f"{key}={value} is the user's word, not the log's."
        + ("" if logged in (None, value) else f" The log says {logged}.")
    ),
    # Disturbances
    "shared_gpu": "Another process used the GPU",
    "gpu_without_nccl": "Horovod had no NCCL on the GPU",
    "unequal_throttling": "The GPU was throttled unequally: {a:.0%} against {b:.0%} of the time",
    # Advice
    "early_stops": "the arms stopped at different steps, so judge it from runs without "
    "stop_at_target and patience",
    "never_in_turns": "no repeat took turns throughout: " + _ADD_REPEATS,
    "few_experiments": "{old} old and {new} new experiments cannot tell this from the machine's "
    "drift. Add experiments, or run old and new as arms of one",
    "few_launches": "it needs more launches on each side",
    "few_seeds": "it takes more seeds to judge a score: run with --seeds 1,2,3",
    "more_seeds": "about {needed} seeds in all would settle it",
    "more_repeats": "about {needed} repeats in all would settle it: " + _ADD_REPEATS,
    "one_repeat": "one repeat gives no interval, and gating takes {needed}: " + _ADD_REPEATS,
    "near_limit": "it lies so near the limit that settling it may take over {most} repeats",
    "narrow_regression": "noise gives this now and then; {added} more repeats would confirm it",
    "unlike_memory": lambda names: (
        f"the runs have no figure of the same kind, only {' against '.join(names)}"
    ),
    "not_logged": "a log does not give it",
    "no_steps": "these runs trained no steps",
    "missing_figure": "a figure is missing or NaN",
    "missing_score": "a score is missing or NaN",
    # Reasons
    "run_failed": lambda repeat, label, error: (
        f"Repeat {repeat} of {label} failed: {(error or 'no cause was recorded').splitlines()[0]}"
    ),
    "run_damaged": "Repeat {repeat} of {label} is damaged: {damage}.",
    "run_unfinished": _run_unfinished,
    "missing_repeats": lambda label, repeats: (
        f"{label} has no run for repeat {', '.join(map(str, repeats))}. Run `bench resume`."
    ),
    "missing_from_new": "{label} is missing from the new runs.",
    "no_old_run": "{label} has no completed run among the old ones.",
    "loss_not_finite": "The loss of {label} is not finite.",
    "different_work": lambda keys: (
        "The arms did different work."
        + (f" If that is meant, pass --allow {' --allow '.join(keys)}." if keys else "")
    ),
    "unknown_parity": "Parity is unknown. To judge without it, pass --allow unknown.",
    "advice": "{metric}: {advice}.",
    "not_judged": "{metric} is not judged: {advice}.",
    "startup_in_peak": "peak_memory: scripts, and the runs of an earlier bench, count start-up in "
    "it, and other runs do not. So a rise may be hidden. Run an old baseline again.",
    "repeats_left_out": _repeats_left_out,
    "experiments_left_out": lambda count, label, side, names: (
        f"Left out {units.count(count, 'experiment')} of {label} that only {side} has: "
        f"{'; '.join(names)}."
    ),
    "other_machine": "The machines differ: {old}; against {new}.",
}
_REMEDIES: dict[Kind, str | Callable[..., str]] = {
    "shared_gpu": "Run again on an idle card.",
    "gpu_without_nccl": "Run `bench setup horovod --force`.",
    "unequal_throttling": lambda counts_power_cap, **_: (
        f"{_POWER_CAP} Run those arms again."
        if counts_power_cap
        else "Check its cooling or lock its clocks, and run again."
    ),
}
