"""The three ways to read an event file must agree."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.store import bulk, lines, packed, replay
from tests.commands import show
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


@pytest.mark.parametrize(("kind", "events"), [("step", STEPS), ("sample", SAMPLES)])
@given(
    st.integers(0, 1500), st.integers(0, 30), st.sampled_from([b"", b"\n", b"null", b'"', b"NaN"])
)
def test_bulk_parsing_gives_the_same_or_declines(kind, events, at, cut, junk):
    data = "".join(json.dumps(event) + "\n" for event in events).encode()
    assert content(bulk.parse(data, kind)) == content(lines.parse(data))
    damaged = data[:at] + junk + data[at + cut :]
    if parsed := bulk.parse(damaged, kind):
        assert content(parsed) == content(lines.parse(damaged))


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
