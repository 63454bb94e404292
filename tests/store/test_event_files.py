"""Event files, their cached form, and their limits."""

import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.store import lines, packed, replay
from tests.commands import invoke, show
from tests.made_up import gpu_sample, step_event, write_run

STEPS = [
    {"event": "start", "rank": 0},
    *(step_event(n, 0.5, flops=10**15, digest=2**48 - n) for n in (1, 2)),
    step_event(3, 0.5, update_norm=None),
    {"event": "peaks", "gpu_reserved_bytes": 5},
]
SAMPLES = [
    {"event": "sample", "t": t, "phase": phase, "cpu_seconds": None, "gpus": gpus}
    | {"rank_memory_bytes": memory}
    for t, phase, memory, gpus in (
        (1, "startup", [None, None], []),
        (2.5, "training", [7, None, 9], [gpu_sample(), gpu_sample(uuid="v", throttled=True)]),
        (3, "training", [], [gpu_sample(uuid="v", throttled=None, power_watts=None)]),
    )
]


def content(parsed):
    tables = (parsed.steps, parsed.samples, parsed.gpus)
    return repr([[table.tolist() for table in tables], parsed.others, parsed.bad_lines])


@pytest.mark.parametrize("events", [STEPS, SAMPLES])
@given(st.integers(0, 1500), st.integers(0, 30), st.sampled_from([b"", b"\n", b"null", b'"']))
def test_the_packed_form_gives_what_parsing_does(tmp_path_factory, events, at, cut, junk):
    data = "".join(json.dumps(event) + "\n" for event in events).encode()
    file = tmp_path_factory.mktemp("events") / "rank-0.jsonl"
    file.write_bytes(data[:at] + junk + data[at + cut :])
    packed.save(file, lines.parse(file))
    assert content(packed.load(file)) == content(lines.parse(file))


def test_only_an_unfinished_last_line_is_forgiven(tmp_path):
    whole = "".join(json.dumps(event) + "\n" for event in STEPS)
    (file := tmp_path / "rank-0.jsonl").write_text(whole + '{"event": "st\n\n{"event": "st')
    parsed = lines.parse(file)
    assert (parsed.steps["step"].tolist(), parsed.bad_lines) == ([1, 2, 3], [6])


def test_a_huge_line_or_record_is_refused_unread(tmp_path):
    run = write_run(tmp_path, "a")
    os.truncate(run / "events/rank-0.jsonl", 180 * 10**6)
    assert "rank-0.jsonl cannot be read (it has a line of more than 16 MiB)" in str(show(run))
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"label": "x" * 10**6}))
    assert "damaged at label: String should have at most" in invoke("show", run, code=2).output
    os.truncate(run / "run.json", 60 * 10**6)
    assert "run.json holds more than 48 MiB" in invoke("show", run, code=2).output


def test_the_packed_form_is_used_only_while_the_events_are_unchanged(tmp_path):
    overflow = {2: {"gradient_norm": float("inf"), "skipped": True}}
    run = write_run(tmp_path / "a", "a", steps=1200, step=overflow)
    (before,) = show(run)
    replay.pack(run)
    assert show(run) == [before]
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copy)
    file = copy / "events/rank-0.jsonl"
    assert len(packed.load(file).steps) == 1200

    file.write_text(file.read_text().replace('"tokens": 900', '"tokens": 300'))
    assert packed.load(file) is None
    assert show(copy)[0]["padding_share"] == 0.5
    (run / "events/rank-0.npz").write_bytes(b"PK\x03\x04 cut off")
    assert show(run) == [before]
