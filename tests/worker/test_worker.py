import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from bench.wire.events import EventFile
from bench.wire.rank_config import RankConfig
from bench.worker import checkpoint, faults, initial_state, recipe, recorder, sharing
from bench.worker.arithmetic import Arithmetic
from bench.worker.delay import added_delay
from bench.worker.digests import SampleHasher, sample_digest
from bench.worker.peak_memory import PeakMemory
from bench.worker.place import Place
from bench.worker.protocol import Batch
from bench.worker.reference import Reference
from bench.worker.step import make_scaler
from bench.worker.stream import SampleStream
from tests.made_up import JOB

CPU = torch.device("cpu")


def order(workers=1, **job):
    return RankConfig("", {}, "", JOB.values() | job, workers, "cpu", "", None, 10, 1)


@given(st.integers(1, 60), st.integers(1, 50), st.integers(0, 2**62))
def test_every_step_is_full_and_every_epoch_has_each_sample_once(samples, batch, seed):
    stream = SampleStream(samples, batch, seed)
    steps = [stream.step(number) for number in range(1, 2 * samples // batch + 2)]
    assert {len(step) for step in steps} == {batch}
    for epoch in np.split(np.concatenate(steps)[: 2 * samples], 2):
        assert sorted(epoch) == list(range(samples))
    assert np.array_equal(SampleStream(samples, batch, seed).step(len(steps)), steps[-1])


@given(
    st.sampled_from([1, 2, 3, 4, 6, 48]),
    st.integers(1, 48),
    st.lists(st.integers(1, 512), min_size=48, max_size=48).map(np.array),
)
def test_ranks_share_a_step_whole_in_equally_many_micro_batches(workers, micro_batch, lengths):
    count = order(workers, micro_batch=micro_batch).micro_batches
    for shares in sharing.in_order(48, workers, count), sharing.by_length(lengths, workers, count):
        assert [len(parts) for parts in shares] == [count] * workers
        parts = [part for own in shares for part in own]
        assert sorted(np.concatenate(parts)) == list(range(48))
        # So a micro-batch that fits in memory unsorted fits sorted, too.
        assert all(0 < len(p) * lengths[p].max() <= micro_batch * lengths.max() for p in parts)


def test_sorting_groups_like_lengths_and_balances_the_ranks():
    lengths = np.array([100, 400, 100, 200, 100, 200, 100, 400])
    shares = sharing.by_length(lengths, 2, 2)
    found = [[lengths[part].tolist() for part in own] for own in shares]
    assert found == [[[400], [200, 200]], [[400], [100] * 4]]


def digest(*samples, width=6):
    ids = torch.tensor([[*sample, *[1] * (width - len(sample))] for sample in samples])
    mask = torch.tensor([[n < len(sample) for n in range(width)] for sample in samples]).long()
    return sample_digest(
        SampleHasher(16, CPU).rows({"input_ids": ids, "attention_mask": mask})[0].numpy()
    )


def test_the_digest_sees_content_but_not_order_padding_or_rank():
    a, b = [5, 6, 7], [8, 9]
    assert digest(a, b) == digest(b, a, width=16) == (digest(a) + digest(b)) % 2**48
    others = [
        digest(a),
        digest(a, a),
        digest(a, b, b),
        digest([8, 6, 7], [5, 9]),
        digest(a, [8, 9, 0]),
    ]
    assert len({digest(a, b), *others}) == 6


def test_the_schedule_warms_up_then_decays_and_spares_biases_and_norms():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    optimizer = recipe.make_optimizer(model, order().job)
    assert [(len(g["params"]), g["weight_decay"]) for g in optimizer.param_groups] == [
        (1, 0.01),
        (3, 0),
    ]
    rates = list(map(recipe.make_schedule(order()), range(10)))
    assert rates == pytest.approx([0, 0.5, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8])


class LaggingClock:
    """Like a GPU's: its stamps can be read only once the device has caught up."""

    now = caught_up = 0.0

    def stamp(self):
        return self.now

    def reached(self, stamp):
        return stamp <= self.caught_up

    def seconds(self, earlier, later):
        assert self.reached(later)
        return later - earlier

    def drain(self):
        self.caught_up = self.now


def test_steps_are_written_late_whole_and_without_their_pauses(tmp_path, monkeypatch):
    clock, file = LaggingClock(), tmp_path / "events"
    monkeypatch.setattr(recorder, "HostClock", lambda: clock)
    record = recorder.Recorder(EventFile(file), CPU, 8, scales_loss=True)
    batch = Batch.from_numpy({"input_ids": np.ones((2, 4)), "attention_mask": np.tri(2, 4, 1)}, {})

    def step(number, norm):
        for part, seconds in (("data", 1), ("forward_backward", 4), ("optimizer", 2)):
            clock.now += seconds
            record.mark(part)
        record.consumed(batch, torch.tensor(0.5))
        record.updated(torch.tensor(norm), 0.1)
        record.end_step(number, number)

    clock.now += 500  # the stack's start-up
    record.begin()
    step(1, 3.0)
    assert not file.read_text()
    clock.now += 0.25  # between the boundary and the pause: the next step's cost
    with record.paused():
        clock.now += 1000
    step(2, float("inf"))
    record.drain()
    first, second = map(json.loads, file.read_text().splitlines())
    assert [first[f"{part}_seconds"] for part in recorder.PARTS] == [1, 4, 2, 0]
    assert [second[f"{part}_seconds"] for part in recorder.PARTS] == [1, 4, 2, 0.25]
    assert (first["samples"], first["tokens"], first["padded_tokens"]) == (2, 5, 8)
    assert (first["skipped"], second["skipped"]) == (False, True)


def test_communication_runs_from_the_last_gradient_until_it_is_reduced(tmp_path, monkeypatch):
    clock, file, model = LaggingClock(), tmp_path / "events", torch.nn.Linear(3, 1)
    monkeypatch.setattr(recorder, "HostClock", lambda: clock)
    monkeypatch.setattr(recorder, "arithmetic", lambda _: Arithmetic(per_token=100, per_pair=1))
    record = recorder.Recorder(EventFile(file), CPU, 8, scales_loss=False)
    record.watch(model)
    batch = Batch.from_numpy({"input_ids": np.ones((2, 4)), "attention_mask": np.tri(2, 4, 1)}, {})
    for wait in (0.5, 2):
        clock.now += 10
        record.consumed(batch, torch.tensor(0.5))
        model(torch.ones(3)).backward()
        clock.now += wait
        record.reduced(2)
    record.updated(torch.tensor(1.0), 0.1)
    record.end_step(1, 1)
    record.drain()
    step = json.loads(file.read_text())
    assert (step["forward_backward_seconds"], step["communication_seconds"]) == (22.5, 2.5)
    assert (step["reduced_bytes"], step["flops"]) == (2 * 4 * 2, 2 * (500 + 2**2 + 3**2))


def test_loss_scaling_does_not_excuse_a_loss_that_is_not_finite(tmp_path):
    record = recorder.Recorder(EventFile(tmp_path / "events"), CPU, 8, scales_loss=True)
    batch = Batch.from_numpy({"input_ids": np.ones((1, 4)), "attention_mask": np.ones((1, 4))}, {})
    record.consumed(batch, torch.tensor(torch.nan))
    record.updated(torch.tensor(torch.nan), 0.1)
    with pytest.raises(FloatingPointError, match="at step 7 the loss is nan"):
        record.end_step(7, 1)


def test_what_only_bench_allocates_is_left_out_of_the_peak():
    memory = PeakMemory(CPU)
    memory.reset()
    before = memory.read()["host_bytes"]
    with memory.excluding():
        torch.ones(2**26)
    assert memory.read()["host_bytes"] < before + 2**26
    torch.ones(2**26)
    with memory.excluding():
        pass
    assert memory.read()["host_bytes"] > before + 2**27


@pytest.mark.parametrize(
    ("wrap", "steps", "words"),
    [(False, False, "shows no state"), (True, True, "other names, such as 0.bias")],
)
def test_a_runner_that_hides_its_state_gets_no_checkpoint(tmp_path, wrap, steps, words):
    model, runner = torch.nn.Linear(2, 1), Reference(Place(0, 1, 0, CPU, tmp_path, 1), None)
    runner.prepare(
        torch.nn.Sequential(model) if wrap else model,
        lambda m: torch.optim.AdamW(m.parameters()),
        1,
    )
    if steps:
        model(torch.ones(2)).backward()
        runner.optimizer.step()
    assert words in checkpoint.save(
        tmp_path, 1, runner, model, make_scaler(order(precision="fp32"))
    )


def test_nor_does_one_whose_optimizer_holds_a_share_of_the_parameters(tmp_path):
    model, runner = torch.nn.Linear(2, 1), Reference(Place(0, 1, 0, CPU, tmp_path, 1), None)
    runner.prepare(model, lambda model: torch.optim.AdamW([model.bias]), 1)
    assert "not all of them" in checkpoint.save(tmp_path, 1, runner, model, None)


def test_advice_on_memory_is_in_the_arms_micro_batch_also_from_a_probe():
    message = faults.describe(MemoryError(), order(micro_batch=6, timed_micro_batch=12)).error
    assert "at micro_batch=12. Set micro_batch=6" in message


@pytest.mark.parametrize(
    ("kind", "settings", "positions"),
    [
        ("bert", {}, 512),
        ("roberta", {"max_position_embeddings": 514}, 512),
        ("gpt2", {}, 1024),
        ("opt", {}, 2048),
        ("deberta-v2", {"position_biased_input": False, "relative_attention": True}, None),
        ("xlnet", {}, None),
        ("llama", {}, None),
    ],
)
def test_only_a_table_of_positions_limits_the_length(kind, settings, positions):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **settings)
        )
    assert initial_state._max_length(model) == positions


@pytest.mark.parametrize("fraction", [0.05, 1, 9])
def test_an_added_delay_does_not_grow_by_waiting_for_another_ranks(fraction):
    began, delays, ended = [0, 0.1], [None, None], 0
    for _ in range(40):
        before, ended = ended, max(began) + 1  # the work takes a second, once both ranks are there
        delays = [
            added_delay(fraction, ended - own, delay)
            for own, delay in zip(began, delays, strict=True)
        ]
        began = [ended + delay for delay in delays]
    assert ended - before == pytest.approx(1 + fraction, rel=0.01)
