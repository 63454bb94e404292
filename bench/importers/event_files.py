"""Imports the scalars of TensorBoard event files, through TensorBoard's own reader."""

import shutil
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from bench.errors import BenchError
from bench.importers.tables import JsonLines
from bench.textfile import open_bytes


def is_event_file(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with open_bytes(path) as file:
        return b"\x1a\rbrain.Event:" in file.read(64)


class EventFile(JsonLines):
    format = "TensorBoard event file"
    stack = "TensorBoard"

    def load(self, path: Path) -> None:
        scalars = list(_scalars(path))
        self.add_columns(dict.fromkeys(["step", "wall_time", *(tag for _, _, tag, _ in scalars)]))
        # Other tags may count epochs or samples, so the loss's tag sets the steps.
        loss, reached, gap = self.layout.roles.get("loss"), 0, 0
        for line, (step, group) in enumerate(groupby(scalars, lambda each: each[0]), 1):
            events = list(group)
            row: dict[str, object] = {tag: value for _, _, tag, value in events}
            if stamps := [time for _, time, tag, _ in events if loss in (tag, None)]:
                row["wall_time"], reached, gap = stamps[0], step, max(gap, step - reached)
            self.take_object(line, {**row, "step": step if step <= reached + gap else reached})


def _scalars(path: Path) -> Iterator[tuple[int, float, str, str]]:
    """Yield the step, time, tag and value of each. The reader stops at a record that is cut off."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise BenchError("Reading event files needs TensorBoard: pip install tensorboard") from None
    with open_bytes(path) as file, tempfile.NamedTemporaryFile() as unpacked:
        shutil.copyfileobj(file, unpacked)
        unpacked.flush()
        for event in EventFileLoader(unpacked.name).Load():
            for value in event.summary.value:
                if not value.tensor.tensor_shape.dim and not value.tensor.string_val:
                    number = make_ndarray(value.tensor)[()]
                    yield event.step, event.wall_time, value.tag, str(number)
