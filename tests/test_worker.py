import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.worker import recipe, recorder
from bench.worker.digests import SampleHasher, sample_digest
from bench.worker.events import EventFile
from bench.worker.order import Order
from bench.worker.protocol import Batch
from bench.worker.stream import SampleStream, share
from tests.made_up import JOB

CPU = torch.device("cpu")


def order(workers=1, **job):
    return Order("", {}, "", JOB.values() | job, workers, "cpu", "", None, None, 10, False, 1)


@given(st.integers(1, 60), st.integers(1, 50), st.integers(0, 2**62))
def test_every_step_is_full_and_every_epoch_has_each_sample_once(samples, batch, seed):
    stream = SampleStream(samples, batch, seed)
    steps = [stream.step(number) for number in range(1, 2 * samples // batch + 2)]
    assert {len(step) for step in steps} == {batch}
    for epoch in np.split(np.concatenate(steps)[: 2 * samples], 2):
        assert sorted(epoch) == list(range(samples))
    assert np.array_equal(SampleStream(samples, batch, seed).step(len(steps)), steps[-1])


@given(st.sampled_from([1, 2, 3, 4, 6, 48]), st.integers(1, 48))
def test_ranks_share_a_step_whole_in_equally_many_micro_batches(workers, micro_batch):
    plan = order(workers, micro_batch=micro_batch)
    shares = [
        share(np.arange(48), SimpleNamespace(rank=r, size=workers), plan) for r in range(workers)
    ]
    assert {len(parts) for parts in shares} == {plan.micro_batches}
    assert all(0 < len(part) <= micro_batch for parts in shares for part in parts)
    assert sorted(np.concatenate([part for parts in shares for part in parts])) == list(range(48))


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
    schedule, rates = recipe.make_schedule(optimizer, order()), []
    for _ in range(10):
        rates.append(optimizer.param_groups[0]["lr"] / JOB.recipe.learning_rate)
        optimizer.step()
        schedule.step()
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
