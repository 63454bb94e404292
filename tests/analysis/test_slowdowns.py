"""Why one arm is slower, on made-up launches and profiles whose answer is known."""

import gzip
import json
from dataclasses import asdict, replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.analysis import remedies
from bench.analysis.costs import ArmCosts, ledgers_of
from bench.analysis.pace import Pace, Rhythm
from bench.analysis.results import load_results
from bench.errors import BenchError
from bench.planning.profiles import plan_profile
from bench.report import breakdown
from bench.wire.ledger import (
    GARBAGE_COLLECTION,
    STEPS_BETWEEN,
    Call,
    Entry,
    Ledger,
    LedgerStep,
    Operator,
    Setup,
    Site,
    Traffic,
)
from tests.commands import compare, invoke
from tests.made_up import step_event, write_run

STEPS, PROFILED = 42, range(3, 15)
LINEAR = Operator("aten::linear", "16x24x128", "fp32")
IN_MODEL = Site("forward", "model.py:7", "x = self.up(x)", module="blocks.0.up (Linear)")
MODEL = Entry(IN_MODEL, LINEAR)
UPDATE = Entry(Site("updating", "train.py:30", "optimizer.step()"))
WAIT = Entry(Site("drawing", "train.py:25", "for batch in loader:", "torch/utils/data/a.py:get"))
SENDING = Entry(Site("communicating", "train.py:29", "loss.backward()"))
LOGGING = Entry(Site("python", "train.py:33", "log(loss)"))
GARBAGE = Entry(Site("python", "train.py:34", "gc.collect()"), Operator(GARBAGE_COLLECTION))
COMPILING = Entry(Site("compiling", "train.py:27", "model(x)"))
SOUND = {MODEL: 60, UPDATE: 20, SENDING: 20}
LOADER = Call(Site("python", "train.py:12"), {"num_workers": 0, "is_a_stream": False})


def write_arm(results, label, spent, setup=None, collectives=1, profiled=None, other_rank=None):
    """`spent` has the milliseconds of each entry in a step, or is a function of the step's number.
    `profiled` is what the profile finds instead, and `other_rank` what it finds on rank 0."""
    spent_in = spent if callable(spent) else lambda _: spent
    arms = ["a", "b"]
    for repeat, wobble in enumerate([1.0, 1.01, 0.99], 1):
        steps = {}
        for n in range(1, STEPS + 1):
            waiting = spent_in(n).get(WAIT, 0)
            rest = wobble * (sum(spent_in(n).values()) - waiting) / 1000
            steps[n] = step_event(n, 0, data_seconds=waiting / 1000, other_seconds=rest)
            del steps[n]["event"], steps[n]["step"]
        write_run(results, label, steps=STEPS, step=steps, repeat=repeat, arms=arms)
    folder = results / f"e/profiles/{arms.index(label) + 1}-{label}"
    folder.mkdir(parents=True)
    for rank, instead in enumerate([other_rank or profiled, profiled]):
        found = [instead or spent_in(n) for n in PROFILED]
        entries = list({entry: None for step in found for entry in step})
        operators = [Operator("unused"), *{x.operator: None for x in entries if x.operator}]
        ledger = Ledger(setup or Setup(), entries, operators)
        for number, step in zip(PROFILED, found, strict=True):
            seconds = {entries.index(entry): value / 1000 for entry, value in step.items()}
            calls = {operators.index(entry.operator): 1 for entry in step if entry.operator}
            sent = {"all_reduce": Traffic(collectives, collectives * 2**20)}
            ledger.steps.append(LedgerStep(number, seconds, calls, sent))
        text = json.dumps(asdict(ledger))
        (folder / f"rank-{rank}.ledger.json.gz").write_bytes(gzip.compress(text.encode()))


def explained(results, spent, sound=SOUND, **more):
    write_arm(results, "a", sound)
    write_arm(results, "b", spent, **more)
    return compare(results, "--baseline", "a")["b"]


def milliseconds(found):
    return {x["kind"]: round(1000 * x["seconds"]) for x in found["slowdowns"]}


WIDER = Entry(IN_MODEL, replace(LINEAR, shapes="16x72x128"))
RECOMPUTING = Entry(replace(IN_MODEL, activity="recomputing"))
ALWAYS_REDUCES = Call(SENDING.site, {"passes": 4, "reducing_passes": 4})


@pytest.mark.parametrize(
    ("changes", "more", "kind", "where", "words"),
    [
        ({LOGGING: 50}, {}, "host", "train.py:33", "`log(loss)`"),
        ({UPDATE: 70}, {}, "optimizer", "train.py:30", "optimizer.step()"),
        ({MODEL: 110}, {}, "operator", "blocks.0.up", "aten::linear on 16x24x128"),
        ({MODEL: 0, WIDER: 110}, {}, "extra_work", "blocks.0.up", "where a has 16x24x128"),
        ({RECOMPUTING: 50}, {}, "extra_work", "model.py:7", "recomputing"),
        (
            {WAIT: 50},
            {"setup": Setup(calls={"loader": LOADER})},
            *("data", "train.py:12", "Its loader has no workers (train.py:12)"),
        ),
        (
            {SENDING: 70},
            {"setup": Setup(calls={"backward": ALWAYS_REDUCES}), "collectives": 4},
            *("communication", "train.py:29", "4 all-reduce calls with 4 MiB, against 1"),
        ),
        (
            {COMPILING: 50},
            {"setup": Setup(failed_guards=["step == 3"])},
            *("recompilation", "train.py:27", "`step == 3`"),
        ),
    ],
)
def test_each_kind_is_named_with_its_place(tmp_path, changes, more, kind, where, words):
    spent = {entry: value for entry, value in (SOUND | changes).items() if value}
    found = explained(tmp_path, spent, **more)
    first = found["slowdowns"][0]
    assert (found["slower"], milliseconds(found)) == ("b", {kind: 50, "unexplained": 0})
    assert 0.04 < first["low"] <= first["seconds"] <= first["high"] < 0.06
    assert first["where"] == where and words in first["text"]


def test_twins_have_nothing_named_whatever_their_profiles_say(tmp_path):
    found = explained(tmp_path, SOUND, profiled=SOUND | {LOGGING: 40})
    assert (found["slower"], found["step_gap"], found["slowdowns"]) == (None, None, [])


def test_the_reasons_describe_the_baseline_if_that_is_the_slower_arm(tmp_path):
    found = explained(tmp_path, SOUND, sound=SOUND | {LOGGING: 50})
    assert (found["slower"], milliseconds(found)["host"]) == ("a", 50)


def test_a_gap_that_the_profile_does_not_show_stays_unexplained(tmp_path):
    found = explained(tmp_path, SOUND | {LOGGING: 50}, profiled=SOUND | {LOGGING: 4})
    assert milliseconds(found) == {"unexplained": 44, "host": 6}


def test_a_saving_is_negative_and_a_moved_line_is_no_difference(tmp_path):
    moved = Entry(replace(IN_MODEL, line="other.py:90", module="net.up (Linear)"), LINEAR)
    found = explained(tmp_path, {moved: 60, UPDATE: 5, SENDING: 20, LOGGING: 65})
    assert milliseconds(found) == {"host": 65, "unexplained": 0, "optimizer": -15}
    assert found["slowdowns"][-1]["text"].endswith("ms a step in the optimizer's update.")


def test_work_in_every_tenth_step_is_named_with_its_period(tmp_path):
    setup = Setup(calls={"collect": Call(GARBAGE.site)})
    found = explained(tmp_path, lambda n: SOUND | {GARBAGE: 500 * (n % 10 == 0)}, setup=setup)
    assert milliseconds(found) == {"host": 50, "unexplained": 0}
    text = found["slowdowns"][0]["text"]
    assert "gc.collect() at train.py:34" in text and "One step in 10 takes 500 ms longer" in text


def test_the_rank_that_holds_the_others_up_is_named_with_its_line(tmp_path):
    found = explained(tmp_path, SOUND | {LOGGING: 50}, other_rank=SOUND | {SENDING: 70})
    first = found["slowdowns"][0]
    assert (first["kind"], first["where"]) == ("communication", "train.py:33")
    assert "50.0 ms a step is waiting for rank 1" in first["text"]


def test_a_slightly_late_rank_is_not_blamed_for_slow_collectives(tmp_path):
    spent = SOUND | {LOGGING: 10, SENDING: 60}
    found = explained(tmp_path, spent, other_rank=SOUND | {SENDING: 70})
    assert milliseconds(found) == {"communication": 40, "host": 10, "unexplained": 0}
    assert found["slowdowns"][1]["text"].endswith("It falls on rank 1, and the others wait.")


UNKNOWN_ENTRY = gzip.compress(b'{"steps": [{"number": 3, "seconds": {"7": 1}}]}', mtime=0)


@pytest.mark.parametrize("damage", [b"", b"\x1f\x8b", UNKNOWN_ENTRY], ids=["empty", "cut", "wrong"])
def test_without_a_whole_profile_the_wait_for_data_is_still_told_apart(tmp_path, damage):
    explained(tmp_path, SOUND | {WAIT: 40, LOGGING: 10})
    (tmp_path / "e/profiles/2-b/rank-1.ledger.json.gz").write_bytes(damage)
    found = compare(tmp_path, "--baseline", "a")["b"]
    assert milliseconds(found) == {"data": 40, "unexplained": 10}


def test_the_reason_is_in_each_report_and_a_line_of_code_stays_text(tmp_path):
    line = Entry(Site("python", "train.py:33", "log(a<script>b)"))
    explained(results := tmp_path / "results", SOUND | {line: 50})
    invoke("report", results, "--out", tmp_path / "report")
    page, markdown = ((tmp_path / "report" / x).read_text() for x in ("index.html", "report.md"))
    printed = " ".join(invoke("compare", results, "--baseline", "a", code=1).stdout.split())
    for text in (page, markdown, printed):
        assert "b takes 50.0 ms longer a step than a" in text and "train.py:33" in text
    assert "<code>log(a&lt;script&gt;b)</code>" in page and "`log(a<script>b)`" in markdown
    assert (tmp_path / "report/slowdowns.png").exists()


costs = st.fixed_dictionaries({x: st.integers(1, 90) for x in (MODEL, UPDATE, LOGGING, WAIT)})


@settings(max_examples=10, deadline=None)
@given(timed=costs, profiled=costs)
def test_the_parts_add_up_to_the_gap_and_come_largest_first(tmp_path_factory, timed, profiled):
    timed |= {SENDING: 120}
    found = explained(tmp_path_factory.mktemp("sums"), timed, profiled=profiled)
    seconds = [each["seconds"] for each in found["slowdowns"]]
    assert sum(seconds) == pytest.approx((sum(timed.values()) - 100) / 1000)
    assert seconds == sorted(seconds, reverse=True)


def one_arm(results, spent, **calls):
    write_arm(results, "a", spent, Setup(calls=calls))
    runs = load_results([results])
    return ArmCosts(runs, ledgers_of(runs[0]))


def test_one_script_gets_advice_with_the_most_that_each_could_gain(tmp_path):
    spent = SOUND | {WAIT: 100, GARBAGE: 200, SENDING: 80, LOGGING: 30}
    calls = {"loader": LOADER, "collect": Call(GARBAGE.site), "backward": ALWAYS_REDUCES}
    advice = [x for x in breakdown.advice(one_arm(tmp_path, spent, **calls)) if not x.is_a_guess]
    assert [(x.remedy, x.where, round(1000 * x.most_seconds)) for x in advice] == [
        ("remedy.no_collect", "train.py:34", 200),
        ("remedy.loader_workers", "train.py:12", 100),
        ("remedy.no_sync", "train.py:29", 60),
        (None, "train.py:33", 30),
    ]


def test_gains_that_fill_the_step_bring_no_remedy_that_does_not_apply(tmp_path):
    noting = Entry(Site("noting_stacks"))
    calls = {"collect": Call(GARBAGE.site), "anomaly": Call(LOGGING.site, {"mode": True})}
    arm = one_arm(tmp_path, {GARBAGE: 200, noting: 20, WAIT: 100}, loader=LOADER, **calls)
    assert [(x.remedy, round(1000 * x.most_seconds)) for x in breakdown.advice(arm)] == [
        ("remedy.no_collect", 200),
        ("remedy.loader_workers", 100),
        ("remedy.no_anomaly_detection", 20),
    ]
    invoke("report", tmp_path, "--out", tmp_path / "report")
    assert "delete the call of gc.collect()" in (tmp_path / "report/index.html").read_text()


def test_the_places_of_a_kind_add_up_to_no_more_than_it(tmp_path):
    other, old = (Entry(Site("python", "train.py:9", code)) for code in ("new()", "old()"))
    found = explained(tmp_path, SOUND | {LOGGING: 60, other: 40}, sound=SOUND | {old: 50})
    assert "30.0 ms is train.py:33 `log(loss)`; 20.0 ms is" in found["slowdowns"][0]["text"]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({"is_a_stream": True}, []),  # each worker would read all of it
        ({"epochs": 1}, ["remedy.loader_workers"]),
        ({"epochs": 3}, ["remedy.persistent_loader_workers"]),
    ],
)
def test_a_loader_gets_only_workers_whose_effect_can_be_checked(tmp_path, seen, expected):
    loader = Call(LOADER.site, LOADER.arguments | seen)
    found = remedies.suggestions(one_arm(tmp_path, SOUND | {WAIT: 100}, loader=loader))
    assert [each.key for each in found if "workers" in each.key] == expected


@pytest.mark.parametrize(
    ("key", "value"), [("loader_workers", "on"), ("loader_workers", "0"), ("no_collect", "4")]
)
def test_a_remedys_bad_value_is_refused(key, value):
    with pytest.raises(BenchError, match=f"remedy.{key} cannot be '{value}'. Give "):
        remedies.override_of(f"remedy.{key}", value)


def paces(seconds_of, steps=200):
    """Three launches, each with noise and a few stalls of its own."""
    random, numbers = np.random.default_rng(0), np.arange(3, steps + 1)
    found = []
    for _ in range(3):
        seconds = np.array([seconds_of(n) for n in numbers]) * random.uniform(
            0.9, 1.1, len(numbers)
        )
        seconds[random.integers(len(numbers), size=3)] *= 2
        found.append(Pace(numbers, seconds, 0 * seconds))
    return found


def test_a_machines_stalls_are_no_rhythm():
    found = Rhythm.of(paces(lambda _: 0.1))
    assert (found.has_slow_steps, found.slow_steps, found.growth) == (False, [], None)


def test_the_profile_goes_to_a_rare_slow_step_and_to_the_end_of_a_growing_run():
    rare, growing = paces(lambda n: 3 if n == 120 else 0.1), paces(lambda n: 0.1 + n / 1000)
    assert Rhythm.of(rare).slow_steps == [120]
    assert Rhythm.of(growing).growth == pytest.approx((0.128, 0.276), rel=0.05)
    stretches = plan_profile([rare, growing], untimed_steps=2).stretches
    assert stretches[0] == (3, 5) and stretches[-2:] == [(120, 120), (198, 200)]


@settings(max_examples=25, deadline=None)
@given(st.integers(4, 300), st.integers(2, 90), st.floats(0.001, 20))
def test_stretches_lie_apart_and_within_the_timed_steps(steps, period, seconds):
    arm = paces(lambda n: seconds * (9 if n % period == 0 else 1), steps)
    stretches = plan_profile([arm], untimed_steps=2).stretches
    for (_, end), (first, last) in pairwise(stretches):
        assert end + STEPS_BETWEEN < first <= last <= steps
