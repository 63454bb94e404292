"""Imports logs that print a line for each step. A format is a few patterns with named groups."""

import math
import re
from collections.abc import Sequence
from typing import ClassVar

from bench.errors import BenchError, suggest
from bench.importers import columns
from bench.importers.rows import Row, StepRows
from bench.importers.scanning import INT, NUM, Match, Scanner

_FACTS = {"planned_steps", "workers", "stated_batch", "rank_batch"}
_ROLE = re.compile(r"(?<!\?P)<(\w+)>")


class StepLines(Scanner, StepRows):
    """Each match with a step is a row. Any other match gives facts, or adds to the last step."""

    is_last_resort = True
    lines: ClassVar[Sequence[re.Pattern[str]]]
    _has_epochs = False

    def start(self) -> None:
        self._handlers = [(pattern, StepLines._match) for pattern in self.lines]
        self._facts: dict[str, str] = {}
        self._step, self.columns = "", {}  # --column is meant for the tables among the files
        groups = [name for each in self.lines for name in each.groupindex]
        self.add_columns(["step", "timestamp", *("workers" if n == "mesh" else n for n in groups)])

    def _match(self, match: Match) -> None:
        cells = {name: text or "1" for name, text in match.groupdict().items() if text is not None}
        if self._has_epochs and "epoch" in match.re.groupindex and "epoch" not in cells:
            return  # dllogger's summary of an epoch, whose only number is not a step
        self._has_epochs |= "epoch" in cells
        self._facts |= {name: cells.pop(name) for name in cells.keys() & _FACTS}
        if mesh := cells.pop("mesh", None):
            self._facts["workers"] = str(math.prod(map(int, re.findall(r"\d{1,9}", mesh))))
        if "next_step" in cells:
            cells["step"] = str(int(cells.pop("next_step")) - 1)
        if (step := cells.get(self.layout.roles["step"])) and (now := self.timestamp(match)):
            cells.setdefault("timestamp", str(now))
        self._step = step or ("0" if "begins" in cells else self._step)
        if cells and self._step not in ("", "-1"):
            row = {**self._facts, self.layout.roles["step"]: self._step, **cells}
            self.take(Row(self.line_number(match), row))

    def finish(self) -> None:
        Scanner.finish(self)
        StepRows.finish(self)


def user_format(patterns: Sequence[str]) -> type[StepLines]:
    """Make the reader for the user's own patterns."""
    try:
        compiled = [re.compile(pattern, re.MULTILINE) for pattern in patterns]
    except (re.error, OverflowError, RecursionError) as error:
        raise BenchError(f"The pattern is not a regular expression: {error}. Correct it.") from None
    groups = [name for pattern in compiled for name in pattern.groupindex]
    for name in groups:
        if name not in columns.ROLES and not columns.is_score(name):
            raise BenchError(
                f"The pattern's group {name} is no role. {suggest(name, columns.ROLES)}"
            )
    if "step" not in groups:
        raise BenchError(r"A pattern needs a group for the step, as in 'step (?P<step>\d+)'.")

    own = {"format": "Lines that match --pattern", "stack": "log", "lines": compiled}
    return type("OwnLines", (StepLines,), own)


def _format(name: str, *patterns: str) -> type[StepLines]:
    """In these patterns, <role> stands for that role's number, and a space for any white space."""
    kinds = dict.fromkeys(("step", "next_step", "planned_steps"), INT) | {"begins": "", "ends": ""}
    spaced = (each.replace(" ", r"\s++") for each in patterns)
    whole = (_ROLE.sub(lambda m: f"(?P{m[0]}{kinds.get(m[1], NUM)})", each) for each in spaced)
    lines = [re.compile(each) for each in whole]
    return type(name, (StepLines,), {"format": name, "stack": name, "lines": lines})


_LOSS = r"(?:step_|average_|train[._])?loss"
_RATE = r"(?:training_sequences_per_second|train\.total_ips)"
BUILT_IN = (
    _format(
        "Megatron-LM",
        r"iteration <step>/\s*+<planned_steps> \|(?: consumed samples: <samples> \|)?[^\n]{0,60}?"
        r" elapsed time per iteration \(ms\): <step_milliseconds> \|"
        r"(?:[^\n\[]{0,300}?global batch size: <stated_batch> \|)?"
        r"(?:[^\n\[]{0,200}?lm.loss: <loss>\s)?",
        r"(?<!test\sdata\s\|\s)(?<!test\sset\s\|\s)lm loss value: <val_loss> \|",
        r"using world size: <workers>,",
        r"\[after training is done\]<ends>",
    ),
    _format(  # A pipeline stage that does not have the loss prints -1, or a sum of those.
        "torchtitan",
        r"(?<!validate\s)step: <step> loss: (?:-[\d.]++|<loss>) (?:grad_norm: \S++ )?memory: ",
        r"validate step: <step> loss: (?:-[\d.]++|<val_loss>) memory: ",
        r"device mesh with (?:parallelism: |\[[^]]{0,99}\], \[)"
        r"(?P<mesh>[\w=,\x20]{1,99}?)(?:, ep=|\])",
        r"global batch size <stated_batch>,",
        r"total steps <planned_steps>\s",
        r"Training starts at step <next_step><begins>[\s,.]",
        r"INFO - Training completed<ends>",
    ),
    _format(
        "NVIDIA dllogger",
        r'DLLL \{"timestamp": "<timestamp>",[^{}]{0,200}?"step": \[?(?:<epoch>, )?<step>\]?, '
        rf'"data": \{{(?:[^{{}}]{{0,400}}?, )??"{_LOSS}": "?<loss>"?[,}}]',
        r'\bfinal_loss"?\s?: "?<loss>"?[\s,}]',
        r'"step": \[\], "data": \{(?=(?:[^{}]{0,400}"raw_train_time": <whole_seconds>[,}])?)'
        rf'[^{{}}]{{0,600}}?"{_RATE}": <mean_samples_per_second><ends>[,}}]',
        r"DLL (?P<timestamp>\S{10}\s\S++) - (?:\(|(?:Training )?Epoch: )<epoch>"
        rf"(?:, | (?:Training )?Iteration: )<step>\)? (?:[\w.]++ : \S++ )*?{_LOSS} : <loss>\s",
        rf"DLL \S++ \S++ -(?: \(\))? (?:Summary: )?(?:[\w.]++ : \S++ ){{0,9}}?{_RATE} : "
        r"<mean_samples_per_second><ends>\s",
    ),
    _format(
        "nanoGPT",
        r"iter <step>: loss <loss>(?: [A-Za-z]++)?, time <single_step_milliseconds>ms",
        rf"step <next_step>: train loss {NUM}(?: [A-Za-z]++)?, val loss <val_loss>\s",
    ),
    _format(  # While step_avg is nan, the clock is still to be reset after the warm-up.
        "modded-nanogpt",
        r"step:<step>/<planned_steps> (?:val_loss:<val_loss> |train_loss:<loss> )?"
        r"train_time:<elapsed_milliseconds>ms step_avg:\d",
    ),
    _format(
        "Horovod synthetic benchmark",
        r"Batch size: <rank_batch> Number of [CG]PUs: <workers>\s",
        rf"Iter #0: {NUM} img/sec per [CG]PU<begins>",
        r"Total img/sec on <workers> [CG]PU\(s\): <mean_samples_per_second> \+-<ends>",
    ),
    DEEPSPEED := _format(
        "DeepSpeed",
        r"/global_step=<step>, RunningAvgSamplesPerSec=<mean_samples_per_second>,",
        r"train_batch_size \.++ <stated_batch>\s",
        r"world_size \.++ <workers>\s",
    ),
)
