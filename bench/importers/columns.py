"""Works out the role of each column of a CSV file: step, loss, a kind of time, and so on."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from bench.errors import BenchError, suggest

ROLES = {
    "step": ("step", "steps", "globalstep", "trainerglobalstep", "iteration", "iter", "update"),
    "epoch": (),
    "elapsed_seconds": ("elapsed", "elapsedtime", "totaltime", "runtime", "relativetime"),
    "step_seconds": ("steptime", "itertime", "iterationtime", "timeperstep", "secondsperstep"),
    "interval_seconds": ("interval",),
    "timestamp": ("timestamp", "walltime", "datetime", "date"),
    "loss": ("loss", "trainloss", "trainingloss"),
    "samples": ("samples", "batchsize", "globalbatch", "globalbatchsize"),
    "samples_per_second": ("samplespersecond", "samplespersec", "samplespers", "throughput"),
    "score": (),
}
CLOCKS = ("elapsed_seconds", "step_seconds", "interval_seconds", "timestamp")
_VAGUE_TIMES = ("time", "seconds", "secs", "duration")
_SCORE = re.compile(
    r"(?i)acc|f1|exact|^em$|score|corr|mcc|eval|^val|bleu|rouge|perplex|auroc|auprc|auc|precision"
    r"|recall|lrap|^(?:in)?correct$|^similar$|^[tf][pn]$"
)


def check_roles(columns: Mapping[str, str]) -> None:
    for role in columns:
        if role not in ROLES:
            raise BenchError(f"--column {role}=...: unknown role. {suggest(role, ROLES)}")


def _alphanumeric(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _without_unit(name: str) -> str:
    return _alphanumeric(re.sub(r"(?i)[ _(\[]+(?:s|secs?|seconds)[)\]]?$", "", name))


def find_roles(header: Sequence[str], given: Mapping[str, str]) -> dict[str, int]:
    """Map each role to its column. The result is empty if this row is not a step table's header."""
    names = [cell.strip() for cell in header]
    chosen = {role: names.index(name) for role, name in given.items() if name in names}
    found = dict(chosen)
    for role, known in ROLES.items():
        if role in given or (role in CLOCKS and given.keys() & CLOCKS):
            continue
        for column, name in enumerate(names):
            whole = _alphanumeric(name)
            fits = whole == role.replace("_", "") or whole in known
            fits |= _without_unit(name) in known and role != "step"
            if fits and column not in found.values() and role != "score":
                found.setdefault(role, column)
    if "step" not in found or len(names) < 2:
        return {}
    if missing := [role for role in given if role not in chosen]:
        raise BenchError(
            f"--column {missing[0]}={given[missing[0]]}: there is no such column. "
            f"{suggest(given[missing[0]], names)}"
        )
    return found


def score_columns(header: Sequence[str], roles: Mapping[str, int]) -> dict[str, int]:
    return {
        name.strip()[:60]: column
        for column, name in enumerate(header)
        if column == roles.get("score") or (column not in roles.values() and _SCORE.search(name))
    }


def vague_clock(header: Sequence[str]) -> int | None:
    """Find a time column whose name does not say which kind of time it holds."""
    names = (_without_unit(name.strip()) for name in header)
    return next((n for n, name in enumerate(names) if name in _VAGUE_TIMES), None)


def clock_role(name: str, steps: Sequence[float], times: Sequence[float]) -> str:
    """Infer from its first rows which kind of time a vaguely named column holds."""
    if times and min(times) > 1e9:
        return "timestamp"
    pairs = [(b, d) for (a, b), (c, d) in pairwise(zip(steps, times, strict=True)) if c > a]
    rising = all(later > earlier for earlier, later in pairs)
    if len(pairs) >= 2 and rising:
        # Elapsed time is near zero at step 0. A time of day or a slowly rising duration is not.
        end = next((n for n in range(1, len(steps)) if steps[n] < steps[n - 1]), len(steps)) - 1
        time_span, step_span = times[end] - times[0], steps[end] - steps[0]
        if step_span > 0 and times[0] <= time_span * (0.2 + 2 * (steps[0] + 1) / step_span):
            return "elapsed_seconds"
    if not rising and all(b - a == 1 for a, b in pairwise(steps)):
        return "step_seconds"
    raise BenchError(
        f"The column {name!r} could be the time so far, a step's, a row's or the time of "
        f"day. Say which with --column elapsed_seconds={name}, step_seconds={name}, "
        f"interval_seconds={name} or timestamp={name}."
    )
