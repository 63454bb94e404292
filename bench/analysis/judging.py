"""Loads the runs that `bench compare` names, and compares them under the user's rules."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from bench.analysis.arms import latest_experiment
from bench.analysis.causes import CauseKind
from bench.analysis.comparison import Comparison
from bench.analysis.matching import compare_sets
from bench.analysis.pairing import compare_experiment
from bench.analysis.results import load_results
from bench.analysis.summary import work
from bench.analysis.verdicts import parse_rules
from bench.errors import BenchError, suggest
from bench.store.read import read_experiments


def judge(
    path: Path,
    new: Path | None,
    baseline: str | None,
    thresholds: Sequence[str],
    allowed: Sequence[str],
    say: Callable[[str], None] = lambda _: None,
) -> list[Comparison]:
    """An unreadable run is an error here, since a gate must not pass on what is left."""
    if (new is None) == (baseline is None):
        raise BenchError("Write `bench compare PATH --baseline LABEL` or `bench compare OLD NEW`.")
    results = load_results([path])
    own = {name for run in results for name in run.own_scores}
    rules = parse_rules(thresholds, allowed, own)
    known = {"unknown", "machine", *(key for run in results for key in work(run.record))}
    if any(run.record.observed for run in results):  # scripts have causes in place of a recipe
        known.update(get_args(CauseKind))
    for key in set(allowed) - known - {"epochs"}:
        raise BenchError(f"--allow {key}: not a recipe key. {suggest(key, known)}")
    if new:
        candidates = load_results([new])
        if not (latest := latest_experiment(candidates, read_experiments(new).values())).runs:
            raise BenchError(f"{latest.id} in {new} has no runs. Resume it, or remove it.")
        return compare_sets(results, candidates, rules)
    latest = latest_experiment(results, read_experiments(path).values())
    say(f"Experiment {latest.id}")
    return compare_experiment(latest, baseline or "", rules)
