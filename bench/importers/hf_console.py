"""Hugging Face on the console: the Trainer, and the classic run_squad.py and its kin.

They share their opening lines, so one reader takes both.
"""

import re
from collections.abc import Mapping

from bench.importers import values
from bench.importers.hf_bars import UnnamedBars
from bench.importers.hf_launch import Launch, settled
from bench.importers.protocol import MOST_SCORES, is_figure
from bench.importers.scanning import CLOCK, INT, NUM, TABLE, Match, Scanner, on

_COUNT = r"(\d[\d,]{0,18}+)\s"
_BAR = (
    rf"%\|[^|\n]{{0,400}}+\|\s*+(?P<done>{INT})/(?P<total>{INT}) \[(?P<clock>{CLOCK})"
    rf"<[^,\]]{{0,20}}+,\s*+(?:(?P<rate>{NUM})|\?)\s?(?P<unit>it/s|s/it)"
)


class HuggingFaceConsole(Scanner):
    format = "Hugging Face console output (Trainer, classic run_squad.py)"

    def __init__(self, columns: Mapping[str, str]) -> None:
        super().__init__(columns)
        self._launch = Launch()
        self._next_bars = UnnamedBars()
        """Those since this launch was over: an evaluation's, or the next launch's."""
        self._model: str | None = None
        self._metrics_until = -1

    @on(r"model_name_or_path='([^']{1,500}+)'")
    def _model_name(self, match: Match) -> None:
        self._model = values.model_name(match[1])

    @on(r"\*\*\*\*\* Running training \*")
    def _header(self, match: Match) -> None:
        launch, now = self._launch, self.stamp(match)
        later = (values.between(launch.began, now) or 0) > 60
        if launch.under_way or later or not launch.announced:  # or else it is another rank's
            self._begin(UnnamedBars())
            self._launch.announced, self._launch.began = True, now

    @on(rf"Instantaneous batch size per (\w++) = {_COUNT}")
    def _rank_batch(self, match: Match) -> None:
        self._launch.rank_batch, self._launch.classic = values.count(match[2]), match[1] == "GPU"

    @on(
        rf"Total train batch size \(w\. parallel, distributed (?:&|&amp;) accumulation\) = {_COUNT}"
    )
    def _global_batch(self, match: Match) -> None:
        self._launch.account.run.global_batch = values.count(match[1])

    @on(rf"Gradient Accumulation steps = {_COUNT}")
    def _accumulation(self, match: Match) -> None:
        self._launch.accumulation = values.count(match[1]) or 1

    @on(rf"Num Epochs = {_COUNT}")
    def _planned_epochs(self, match: Match) -> None:
        self._launch.planned_epochs = values.count(match[1])

    @on(rf"Total optimization steps = {_COUNT}")
    def _planned(self, match: Match) -> None:
        self._launch.account.run.planned_steps = values.count(match[1])

    @on(rf"training from (?:checkpoint with epoch {INT} and )?global step {_COUNT}")
    def _resumed(self, match: Match) -> None:
        run = self._launch.account.run
        run.resumed, run.timed_from_step = True, values.count(match[1]) or 0

    @on(_BAR)
    def _bar(self, match: Match) -> None:
        done, total = int(match["done"]), int(match["total"])
        seconds, launch = values.clock_seconds(match["clock"]), self._launch
        name = match.string[max(0, match.start() - 20) : match.start()].rstrip("0123456789")
        name = name.rstrip(" ")
        if name.endswith("Iteration:") and not launch.over:
            rate = float(match["rate"] or 0)
            per_second = 1 / rate if rate and match["unit"] == "s/it" else rate
            launch.epochs.iteration(done, total, seconds, per_second)
            steps = launch.epochs.steps(launch.accumulation)
            if steps > launch.account.run.timed_from_step:
                launch.account.run.seconds.add(steps, launch.epochs.seconds)
        elif name.endswith("Epoch:") and not launch.over:
            launch.epochs.epoch(done, seconds)
        elif not name.endswith(":"):
            if not launch.over and launch.bars.restarts(done, total):
                self._begin(UnnamedBars())
            (self._next_bars if self._launch.over else self._launch.bars).move(done, total, seconds)

    @on(r"\{(?='\w)" + TABLE.removeprefix(r"\{"))
    def _entry(self, match: Match) -> None:
        if match[0] == self._launch.last_entry:
            return  # another host's
        entry = values.numbers(match[0])
        training = "train_runtime" in entry or {"loss", "epoch"} <= entry.keys()
        ours = "epoch" in entry or any(name.endswith("_runtime") for name in entry)
        ours |= self._launch.announced or self._launch.under_way
        if not training and not (ours and any(name.startswith("eval_") for name in entry)):
            return
        epoch = entry.get("epoch", self._launch.epoch)
        if not is_figure(epoch):
            return
        if training and self._launch.over:
            self._begin(self._next_bars)
        bars = self._launch.bars
        if (
            training
            and epoch < self._launch.epoch
            and bars.latest
            and bars.latest is not bars.at_loss
        ):
            # With no header, another batch size makes another total, and only the epoch goes back.
            latest = bars.latest
            self._begin(UnnamedBars({latest.total: latest}, latest, latest))
        if "loss" in entry:
            self._launch.bars.at_loss = self._launch.bars.outer
        self._launch.account.take(entry, epoch)
        if not self._launch.over or training:
            self._launch.epoch = max(epoch, self._launch.epoch)
        self._launch.last_entry = match[0]

    @on(r"\*\*\*\*\* \w{1,20}+ metrics \*")
    def _metrics(self, match: Match) -> None:
        self._metrics_until = self.offset(match) + 8000

    @on(rf"eval_[\w/@.-]{{1,100}}+ = ({NUM})\s")
    def _evaluation_metric(self, match: Match) -> None:
        """These have more digits than the entries of transformers 5."""
        if self.offset(match) < self._metrics_until and len(self._launch.metrics) < MOST_SCORES:
            self._launch.metrics[match[0].split()[0]] = float(match[1])

    @on(r"Training completed\. Do not forget")
    def _done(self, match: Match) -> None:
        self._launch.said_done = True

    @on(rf"global_step = ({INT}), average loss")
    def _classic_end(self, match: Match) -> None:
        launch = self._launch
        if not launch.over:
            launch.classic, launch.logged_steps = True, int(match[1])
            launch.ended = self.stamp(match)
            launch.account.run.status = "completed"

    @on(rf"Evaluation done in total ({NUM}) secs")
    def _classic_evaluation(self, match: Match) -> None:
        if not self._launch.over:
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
        scores, launch = (
            values.with_squad_names({name: value for name, value, _ in named}),
            self._launch,
        )
        if launch.announced or launch.under_way or {"exact", "f1"} <= scores.keys():
            launch.classic = True
            if not launch.account.run.quality:
                launch.account.run.wall_seconds = values.between(launch.began, self.stamp(match))
            launch.account.run.score(None, scores)

    def finish(self) -> None:
        super().finish()
        self._close()

    def _begin(self, bars: UnnamedBars) -> None:
        self._close()
        self._launch, self._next_bars = Launch(bars=bars), UnnamedBars()
        self._launch.account.run.job = self._model

    def _close(self) -> None:
        if run := settled(self._launch):
            run.job = run.job or self._model
            self.add(run)
