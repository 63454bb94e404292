"""Works out the role of each column of a table: step, loss, a kind of time, and so on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from bench.errors import BenchError, suggest

# Each role's usual names, without punctuation. Of several in one table, the earliest here is used.
ROLES = {
    "step": "globalstep trainglobalstep trainerglobalstep currentsteps step steps iteration iter "
    "update",
    "planned_steps": "totalsteps maxsteps",
    "epoch": "",
    "elapsed_seconds": "elapsed elapsedtime totaltime runtime relativetime trainruntime",
    "elapsed_milliseconds": "elapsedms",
    "step_seconds": "steptime itertime iterationtime timeperstep secondsperstep",
    "step_milliseconds": "steptimems itertimems stepms",
    "single_step_milliseconds": "",
    "interval_seconds": "interval",
    "timestamp": "walltime datetime date",
    "loss": "loss trainlossstep lossstep trainloss trainingloss losstrain lmloss trainlossepoch "
    "lossmetricsglobalavgloss",
    "samples": "batchsize globalbatch globalbatchsize",
    "samples_per_second": "samplespersec samplespers throughput",
    "workers": "worldsize numgpus gpus",
    "arm": "",
    "score": "",
}
CLOCKS = tuple(role for role in ROLES if role.endswith(("seconds", "timestamp")))
# These are read only under exactly these names, which the built-in patterns and the Trainer use.
_EXACT = re.compile(
    r"(?:train/)?(train_(?:runtime|loss|(?:samples|steps)_per_second)|eval[_/](?:\w+_)?runtime"
    r"|begins|ends|stated_batch|rank_batch|whole_seconds|mean_samples_per_second)"
)
_VAGUE_TIMES = ("time", "seconds", "secs", "duration")
_ARMS = re.compile(
    r"arm|run(?:name|id)?|experiment|strategy|stack|framework|backend|method|variant|config|setup"
    r"|model|seed|repeat|trial|workers|worldsize|numgpus|gpus"
)
_SCORE = re.compile(
    r"(?i)acc(?!um|el)|f1|exact|^em$|score|corr|mcc|eval|^val(?!ue)|bleu|rouge|perplex|auroc|auprc"
    r"|auc|precision|recall|lrap|^(?:in)?correct$|^similar$|^[tf][pn]$|loss.(?:val|test)"
)
_NOT_A_SCORE = re.compile(
    r"(?i)time|per.sec|throughput|seconds|[_/](?:samples|steps?|tokens)$| vs "
)


class Layout:
    """Holds what each column of a table is for."""

    def __init__(self, header: Iterable[str], given: Mapping[str, str]) -> None:
        self.names = names = dict.fromkeys(header)
        self.roles = roles = {role: name for role, name in given.items() if name in names}
        # Of two names that look alike the first is used, unless it is W&B's own, such as _step.
        free = sorted((n for n in names if n not in roles.values()), key=lambda n: n[:1] == "_")
        plain = {_alphanumeric(name): name for name in reversed(free)}
        unitless = {_without_unit(name): name for name in reversed(free)}
        for role, usual in ROLES.items():
            known = plain if role == "step" else unitless | plain
            wanted = [role.replace("_", "")] * (role not in ("step", "score")) + usual.split()
            chosen = role in given or (role in CLOCKS and given.keys() & CLOCKS)
            if not chosen and (found := next((known[w] for w in wanted if w in known), None)):
                roles[role] = found
        arm, score = roles.pop("arm", None), roles.pop("score", None)
        self.scores = [n for n in names if n == score or (n not in roles.values() and is_score(n))]
        arms = [name for name in names if _ARMS.fullmatch(_alphanumeric(name))]
        self.arms = arms if "arm" not in given else [arm] if arm else []
        """The columns whose values tell one run from another."""
        roles |= {exact[1].replace("/", "_"): n for n in names if (exact := _EXACT.fullmatch(n))}
        self.vague_clock = next((unitless[n] for n in _VAGUE_TIMES if n in unitless), None)
        """A time column whose name does not say which kind of time it holds."""
        self.names_a_clock = bool(given.keys() & CLOCKS)
        is_a_batch = _alphanumeric(roles.get("samples", "")) == "batchsize" and "workers" in roles
        self.may_count_one_rank = "samples" not in given and (is_a_batch or "rank" in names)
        self.may_count_one_rank &= "global" not in roles.get("samples", "")
        self.counts_log_calls = roles.get("step") == "_step" and "step" not in given

    @property
    def has_steps(self) -> bool:
        figures = self.roles.keys() - {"step", "epoch", "workers", "planned_steps"}
        return "step" in self.roles and bool(figures or self.scores or self.vague_clock)

    def check(self, given: Mapping[str, str]) -> None:
        for role, name in given.items():
            if name and name not in self.names:
                raise BenchError(
                    f"--column {role}={name}: there is no such column. {suggest(name, self.names)}"
                )


def check_roles(columns: Mapping[str, str]) -> None:
    for role in columns:
        if role not in ROLES:
            raise BenchError(f"--column {role}=...: unknown role. {suggest(role, ROLES)}")


def _alphanumeric(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _without_unit(name: str) -> str:
    return _alphanumeric(re.sub(r"(?i)[ _(\[]+(?:s|secs?|seconds)[)\]]?$", "", name))


def is_score(name: str) -> bool:
    return bool(_SCORE.search(name)) and not _NOT_A_SCORE.search(name)


def split_by_run(
    header: Sequence[str], given: Mapping[str, str]
) -> tuple[dict[str, dict[str, int]], Mapping[str, str]]:
    """Split the `RUN - METRIC` columns of a W&B chart by run. Naming one of them picks its run."""
    places = {name: n for n, name in reversed([*enumerate(header)])}
    own = {n: n.rpartition(" - ") for n in header if " - " in n and f"{n}__MIN" in places}
    shared = {name: places[name] for name in header if not own or " - " not in name}
    named = [own[name][0] for name in given.values() if name in own]
    runs = named or [run for run, _, _ in own.values()]
    by_run = {run: dict(shared) for run in runs or [""]}
    for name, (run, _, metric) in own.items():
        by_run.get(run, {})[metric] = places[name]
    return by_run, {role: own[name][2] if name in own else name for role, name in given.items()}


def clock_role(name: str, by_step: Sequence[tuple[float, float]]) -> str:
    """Infer from its first rows which kind of time a vaguely named column holds."""
    steps, times = [step for step, _ in by_step], [time for _, time in by_step]
    if times and min(times) > 1e9:
        return "timestamp"
    pairs = [(b, d) for (a, b), (c, d) in pairwise(by_step) if c > a]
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
