"""Which values a data set reads, and which lines may change them."""

import importlib.util
from types import SimpleNamespace

import pytest

from bench.observer import stale_workers
from bench.observer.stale_workers import later_assignment, state_of

ROWS = """
import torch
SCALE = 1.0
class Blur:
    def __init__(self):
        self.radius = 1
    def __call__(self, row):
        return row * self.radius
class Rows:
    def __init__(self):
        self.inputs, self.noise, self.steps, self.score = torch.zeros(4), 0.1, [Blur()], 0
        self.shared = torch.zeros(1).share_memory_()
    def _noisy(self, row):
        return row + self.noise * SCALE + self.shared
    def __getitem__(self, index):
        return self.steps[0](self._noisy(self.inputs[index]))
rows = Rows()
"""


def imported(folder, monkeypatch, more=""):
    (file := folder / "rows.py").write_text(ROWS + more)
    specification = importlib.util.spec_from_file_location("rows", file)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    monkeypatch.setattr(stale_workers, "sys", SimpleNamespace(modules={"rows": module}))
    return module


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ("rows.noise += 1", ["Rows.noise"]),
        ("rows.inputs.add_(1)", ["Rows.inputs"]),
        ("rows.steps[0].radius = 2", ["Blur.radius"]),
        ("SCALE = 2.0", ["SCALE"]),
        ("rows.score = 9", []),  # loading does not read it
        ("rows.shared.add_(1)", []),
    ],
)
def test_a_change_to_what_loading_reads_is_seen(tmp_path, monkeypatch, change, names):
    module = imported(tmp_path, monkeypatch)
    before = state_of(module.rows)
    exec(change, vars(module))
    assert [name for name, value in state_of(module.rows).items() if value != before[name]] == names


@pytest.mark.parametrize(
    ("more", "is_found"),
    [
        ("for epoch in ():\n    if epoch > 100: rows.noise = 3", True),
        ("for epoch in (): SCALE *= 2", True),
        ("def later():\n    global SCALE\n    SCALE = 2", True),
        ("def later(): rows.steps[0].radius = 2", True),
        ("rows.noise = 0.2", False),  # once, before training
        ("for epoch in (): rows.score = 1", False),
        ("class Other:\n    def step(self): self.noise = 1", False),
    ],
)
def test_a_line_that_may_change_it_late_is_found(tmp_path, monkeypatch, more, is_found):
    module = imported(tmp_path, monkeypatch, more)
    found = later_assignment(state_of(module.rows))
    assert (found is not None and "rows.py:" in found) == is_found
