"""How a rank shares out each moment of a step, on made-up timelines and under the real profiler."""

import gc
import sys
import time
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from bench.store.profiles import read_ledgers
from bench.wire.ledger import GARBAGE_COLLECTION, Operator, ProfilePlan, Site, Traffic
from bench.worker.profiling.profile import Profile
from bench.worker.profiling.sites import site_of, stack_of
from bench.worker.profiling.timeline import Collective, Kernel, Sample, Span, Timeline, account

MS = 1_000_000
LINEAR, GELU = Operator("aten::linear", "8x4"), Operator("aten::gelu", "8x4")
FORWARD, BACKWARD, LOGGING = Site("forward", "a.py:1"), Site("backward"), Site("python", "a.py:9")


def samples(*stretches):
    """Takes each site with the milliseconds for which it lasts."""
    sites = [site for site, length in stretches for _ in range(length)]
    return [Sample((n + 1) * MS, MS, site) for n, site in enumerate(sites)]


def milliseconds(timeline, end, key):
    (step,) = account(timeline, [(0, end * MS)])
    found = Counter()
    for entry, seconds in step.seconds.items():
        found[key(entry)] += 1000 * seconds
    return {name: round(value, 6) for name, value in found.items() if value}


def test_operators_keep_their_exact_time_and_the_time_between_them_goes_to_the_line():
    spans = [Span(0, 3 * MS, LINEAR), Span(3 * MS, 4 * MS, GELU)]
    timeline = Timeline(spans, samples((FORWARD, 4), (LOGGING, 6)))
    assert milliseconds(timeline, 10, lambda x: (x.operator, x.site.line)) == {
        (LINEAR, "a.py:1"): 3,
        (GELU, "a.py:1"): 1,
        (None, "a.py:9"): 6,
    }


def test_the_host_costs_only_while_the_gpu_has_nothing_to_do():
    """The host launches a kernel of 6 ms and logs for 9, so the GPU waits before it and after."""
    timeline = Timeline([Span(0, MS, LINEAR)], samples((FORWARD, 1), (LOGGING, 9)))
    timeline.kernels = [Kernel(MS, 7 * MS, launched_at=MS // 2)]
    assert milliseconds(timeline, 10, lambda x: (x.operator, x.on_device)) == {
        (LINEAR, False): 1,
        (LINEAR, True): 6,
        (None, False): 3,
    }


def test_communication_on_a_gpu_costs_only_where_no_kernel_hides_it():
    timeline = Timeline([Span(0, MS, LINEAR)], samples((BACKWARD, 10)))
    timeline.kernels = [Kernel(0, 6 * MS, 0), Kernel(2 * MS, 10 * MS, 0, communicates=True)]
    found = milliseconds(timeline, 10, lambda x: x.site.activity)
    assert found == {"backward": 6, "communicating": 4}


def test_a_backward_pass_that_is_blocked_during_a_collective_is_communicating():
    seen = samples((BACKWARD, 10))
    timeline = Timeline([], [*seen[:4], *(each._replace(blocked=1.0) for each in seen[4:])])
    timeline.collectives = [Collective(n * MS, 10 * MS, "all_reduce", 100) for n in (3, 4)]
    found = milliseconds(timeline, 10, lambda x: x.site.activity)
    assert found == {"backward": 4, "communicating": 6}
    assert account(timeline, [(0, 10 * MS)])[0].collectives == {"all_reduce": Traffic(2, 200)}


stretches = st.lists(st.tuples(st.integers(0, 20 * MS), st.integers(1, 5 * MS)), max_size=8)


@given(stretches, stretches, stretches, st.integers(0, 20))
def test_the_entries_of_any_step_add_up_to_its_time(operators, kernels, transfers, sampled):
    timeline = Timeline([Span(a, a + b, LINEAR) for a, b in operators], samples((FORWARD, sampled)))
    timeline.kernels = [Kernel(a, a + b, a // 2) for a, b in kernels]
    timeline.kernels += [Kernel(a, a + b, a, communicates=True) for a, b in transfers]
    steps = account(timeline, [(0, 8 * MS), (8 * MS, 20 * MS)])
    assert [sum(step.seconds.values()) for step in steps] == pytest.approx([0.008, 0.012])


def test_a_stored_line_has_no_string_and_no_comment():
    site = site_of(stack_of(sys._getframe()), "hunter2"[:0])  # and no hunter2 here
    assert site.code == 'site = site_of(stack_of(sys._getframe()), "..."[:0])'


def test_a_real_profile_finds_lines_modules_recomputation_and_garbage(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    profile, handlers = Profile(str(tmp_path), 0, ProfilePlan([(2, 3), (6, 9)])), list(gc.callbacks)
    for step in range(1, 11):
        profile.begin_step(step)
        checkpoint(model, torch.ones(1024, 512), use_reentrant=False).sum().backward()
        optimizer.step()
        time.sleep(0.03)
        gc.collect(0)
        profile.end_step(step)

    (ledger,) = read_ledgers(tmp_path, 1)
    assert [step.number for step in ledger.steps] == [2, 3, 6, 7, 8, 9]
    assert (tmp_path / "rank-0.trace.json.gz").exists() and gc.callbacks == handlers
    linear = ledger.operators.index(Operator("aten::linear", "1024x512, 512x512, 512", "fp32"))
    assert [step.calls[linear] for step in ledger.steps] == [1] * 6  # the last four borrow
    sites = [entry.site for entry in ledger.entries]
    assert {"forward", "recomputing", "backward"} <= {site.activity for site in sites}
    assert "0 (Linear)" in {site.module for site in sites}
    assert "time.sleep(0.03)" in {site.code for site in sites}
    assert Operator(GARBAGE_COLLECTION) in ledger.operators
