"""Imports console logs of the Hugging Face Trainer and of classic scripts such as run_squad.py.

They have the same opening lines, so one importer reads both.
"""

import re

from bench import units
from bench.importers import values
from bench.importers.hf_bars import UnnamedBars
from bench.importers.hf_entries import is_summary
from bench.importers.hf_launch import Launch, to_run
from bench.importers.protocol import MAX_SCORES, is_plausible
from bench.importers.scanning import CLOCK, INT, NUM, TABLE, Match, Scanner, on

_COUNT = r"(\d[\d,]{0,18}+)\s"
_BAR = (
    rf"%(?:\|[^|\n]{{0,400}}+\|)?\s*+(?P<done>{INT})/(?P<total>{INT}) \[(?P<clock>{CLOCK})"
    rf"<[^,\]]{{0,20}}+,\s*+(?:(?P<rate>{NUM})|\?)\s?(?P<unit>it/s|s/it)"
)
_NAME_OF_TRAINING = re.compile(r"(?i)\b(?:train(?:ing)?|steps?):$")


class HuggingFaceConsole(Scanner):
    format = "Hugging Face console output (Trainer, classic run_squad.py)"

    def start(self) -> None:
        self._launch = Launch()
        self._next_bars = UnnamedBars()
        """The bars since this launch completed. They belong to an evaluation or the next launch."""
        self._model: str | None = None
        self._metrics_until = -1

    @on(r"model_name_or_path='([^']{1,500}+)'")
    def _model_name(self, match: Match) -> None:
        self._model = values.model_name(match[1])

    @on(r"\*\*\*\*\* Running training \*")
    def _header(self, match: Match) -> None:
        launch, now = self._launch, self.timestamp(match)
        later = (values.elapsed(launch.began, now) or 0) > values.RANK_SKEW_SECONDS
        if launch.in_progress or later or not launch.announced:  # else another rank printed it
            self._begin(UnnamedBars())
            self._launch.announced, self._launch.began = True, now

    @on(rf"Instantaneous batch size per (\w++) = {_COUNT}")
    def _rank_batch(self, match: Match) -> None:
        self._launch.rank_batch, self._launch.classic = values.count(match[2]), match[1] == "GPU"

    @on(
        rf"Total train batch size \(w\. parallel, distributed (?:&|&amp;) accumulation\) = {_COUNT}"
    )
    def _global_batch(self, match: Match) -> None:
        self._launch.entries.run.global_batch = values.count(match[1])

    @on(rf"Gradient Accumulation steps = {_COUNT}")
    def _accumulation(self, match: Match) -> None:
        self._launch.accumulation = values.count(match[1]) or 1

    @on(rf"Num examples = {_COUNT}")
    def _examples(self, match: Match) -> None:
        self._launch.examples = self._launch.examples or values.count(match[1])

    @on(rf"Num Epochs = {_COUNT}")
    def _planned_epochs(self, match: Match) -> None:
        self._launch.planned_epochs = values.count(match[1])

    @on(rf"Total optimization steps = {_COUNT}")
    def _planned(self, match: Match) -> None:
        self._launch.entries.run.planned_steps = values.count(match[1])

    @on(rf"training from (?:checkpoint with epoch {INT} and )?global step {_COUNT}")
    def _resumed(self, match: Match) -> None:
        run = self._launch.entries.run
        run.resumed, run.timed_from_step = True, values.count(match[1]) or 0

    @on(_BAR)
    def _bar(self, match: Match) -> None:
        done, total = int(match["done"]), int(match["total"])
        seconds, launch = units.seconds_in(match["clock"]) or 0.0, self._launch
        name = match.string[max(0, match.start() - 20) : match.start()].rstrip("0123456789")
        name, planned = name.rstrip(" "), launch.entries.run.planned_steps
        if name.endswith("Iteration:") and not launch.completed:
            rate = float(match["rate"] or 0)
            per_second = 1 / rate if rate and match["unit"] == "s/it" else rate
            launch.epochs.iteration(done, total, seconds, per_second)
            steps = launch.epochs.steps(launch.accumulation)
            if steps > launch.entries.run.timed_from_step:
                launch.entries.run.seconds.add(steps, launch.epochs.seconds)
        elif name.endswith("Epoch:") and not launch.completed:
            launch.epochs.epoch(done, seconds)
        elif not name.endswith(":") or _NAME_OF_TRAINING.search(name) or total == planned:
            if not launch.completed and launch.bars.restarts(done, total):
                self._begin(UnnamedBars())
            launch, outer = self._launch, self._launch.bars.outer
            closes = outer and outer.done < done == total == outer.total  # drawn after the summary
            bars = self._next_bars if launch.completed and not closes else launch.bars
            bars.move(done, total, seconds)
            if bars.latest:
                bars.latest.evaluation_seconds = launch.entries.evaluation_seconds.total_at(1e30)

    @on(r"\{(?='\w)" + TABLE.removeprefix(r"\{"))
    def _entry(self, match: Match) -> None:
        if match[0] == self._launch.last_entry:
            return  # another host has printed this entry too
        if "'loss': 0.0000, 'learning_rate': 0.0000e+00" in match[0]:
            return  # LLaMA-Factory prints these zeros for an entry that has no loss
        entry = values.numbers(match[0])
        training = is_summary(entry) or {"loss", "epoch"} <= entry.keys()
        ours = "epoch" in entry or any(name.endswith("_runtime") for name in entry)
        ours |= self._launch.announced or self._launch.in_progress
        if not training and not (ours and any(name.startswith("eval_") for name in entry)):
            return
        epoch = entry.get("epoch", self._launch.epoch)
        if not is_plausible(epoch):
            return
        if training and self._launch.completed:
            self._begin(self._next_bars)
        latest, at_loss = self._launch.bars.latest, self._launch.bars.at_loss
        if training and epoch < self._launch.epoch - 0.005 and latest and latest is not at_loss:
            # A relaunch with another batch size and no header shows as a new bar and a lower epoch.
            self._begin(UnnamedBars({latest.total: latest}, latest, latest))
        if "loss" in entry:
            self._launch.bars.at_loss = self._launch.bars.outer
            if seconds := values.elapsed(self._launch.began, self.timestamp(match)):
                self._launch.seconds_by_epoch.add(epoch, seconds)
        self._launch.entries.add(entry, epoch)
        if not self._launch.completed or training:
            self._launch.epoch = max(epoch, self._launch.epoch)
        self._launch.last_entry = match[0]

    @on(r"\*\*\*\*\* \w{1,20}+ metrics \*")
    def _metrics(self, match: Match) -> None:
        self._metrics_until = self.offset(match) + 8000

    @on(rf"eval_[\w/@.-]{{1,100}}+ = ({NUM})\s")
    def _evaluation_metric(self, match: Match) -> None:
        """Read the closing metrics, which have more digits than the entries of transformers 5."""
        if self.offset(match) < self._metrics_until and len(self._launch.metrics) < MAX_SCORES:
            self._launch.metrics[match[0].split()[0]] = float(match[1])

    @on(r"Training completed\. Do not forget")
    def _done(self, match: Match) -> None:
        self._launch.printed_completion = True

    @on(rf"global_step = ({INT}), average loss")
    def _classic_end(self, match: Match) -> None:
        launch = self._launch
        if not launch.completed:
            launch.classic, launch.logged_steps = True, int(match[1])
            launch.ended = self.timestamp(match)
            launch.entries.run.status = "completed"

    @on(rf"Evaluation done in total ({NUM}) secs")
    def _classic_evaluation(self, match: Match) -> None:
        if not self._launch.completed:
            self._launch.evaluation_seconds += float(match[1])

    @on(rf"Results: ({TABLE})")
    def _classic_scores(self, match: Match) -> None:
        # With --eval_all_checkpoints each name ends in its checkpoint's step. The last is kept.
        found = [
            (re.fullmatch(r"(.+?)(?:_(\d{2,15}))?", name), value)
            for name, value in values.numbers(match[1]).items()
        ]
        named = [(m[1], value, int(m[2] or 10**15)) for m, value in found if m]
        named.sort(key=lambda each: each[2])
        scores = values.with_squad_names({name: value for name, value, _ in named})
        launch, run = self._launch, self._launch.entries.run
        if launch.announced or launch.in_progress or {"exact", "f1"} <= scores.keys():
            launch.classic = True
            if not run.quality:
                run.wall_seconds = values.elapsed(launch.began, self.timestamp(match))
            run.score(None, scores)

    def _begin(self, bars: UnnamedBars) -> None:
        self.end_launch()
        self._launch, self._next_bars = Launch(bars=bars), UnnamedBars()
        self._launch.entries.run.job = self._model

    def end_launch(self) -> None:
        if run := to_run(self._launch):
            run.job = run.job or self._model
            self.add(run)
