"""The fast recipe changes how a step is computed, and nothing about what. On a real model."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from bench.jobs.load import read_job
from bench.planning import assets
from bench.tasks.squad import sources
from bench.tasks.squad.training import SquadWorkload
from bench.wire.rank_config import RankConfig
from bench.worker import recipe
from bench.worker.arithmetic import arithmetic
from bench.worker.place import Place
from bench.worker.stream import Feed

pytestmark = pytest.mark.slow
PLAIN = {"sort_by_length": False, "fused_optimizer": False, "attention": "eager"}


@pytest.fixture(scope="module")
def job(data):
    settings = {"data.train": str(data / "squad/train-v2.0-first10.json"), "max_eval_examples": 0}
    settings |= {"dropout": 0, "micro_batch": 6}
    return read_job("squad2-quick").updated(settings, "").checked()


@pytest.fixture(scope="module")
def fast(job):
    prepared = assets.prepare(job)
    folders = str(prepared.state.folder), str(prepared.train.folder)
    return RankConfig("", {}, "", job.values(), 2, "cpu", *folders, 10, 1)


def changed(order, **settings):
    return replace(order, job=order.job | settings)


def parts(order):
    workload = SquadWorkload(Path(order.train_folder), order.job)
    places = [Place(rank, 2, rank, torch.device("cpu"), Path(), 1) for rank in (0, 1)]
    feeds = [Feed(workload, order, place) for place in places]
    return recipe.load_model(order), workload, feeds


def train(order):
    """Both ranks' work in one process: each step's gradient, and the positions each rank ran."""
    model, workload, feeds = parts(order)
    optimizer, gradients, positions = recipe.make_optimizer(model, order.job), [], [0, 0]
    for number in (1, 2):
        for rank, feed in enumerate(feeds):
            batches, weight = feed.take(number)
            for batch in batches:
                (workload.loss(model(**batch.inputs), batch) / weight).backward()
                positions[rank] += batch.inputs["input_ids"].numel()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    return gradients, positions


@pytest.fixture(scope="module")
def plain(fast):
    return train(changed(fast, **PLAIN))


@pytest.mark.parametrize("more", [{}, {"prefetch": True, "gradient_checkpointing": True}])
def test_its_gradients_are_the_plain_ones_within_rounding(fast, plain, more):
    gradients, positions = train(changed(fast, **more))
    for ours, theirs, tolerance in zip(gradients, plain[0], (2e-6, 1e-4), strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()
    assert sum(positions) < 0.8 * sum(plain[1])
    assert max(positions) < 1.1 * min(positions)


class HostReads(TorchDispatchMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        self.count += any(word in str(operation) for word in ("_local_scalar_dense", "nonzero"))
        return operation(*arguments, **named or {})


def test_no_micro_batch_makes_the_host_wait(fast):
    model, workload, feeds = parts(fast)
    batch = feeds[0].take(1)[0][0]
    with HostReads() as reads:
        workload.loss(model(**batch.inputs), batch).backward()
    assert reads.count == 0
    with HostReads() as reads:
        model.base_model(**batch.inputs)  # without the ready-made mask
    assert reads.count > 0


def test_flops_are_what_torch_counts(fast):
    model, _, _ = parts(changed(fast, **PLAIN))
    ids, cost = torch.ones(3, 200, dtype=torch.long), arithmetic(model)
    with FlopCounterMode(display=False) as counter:
        model(ids, attention_mask=ids).start_logits.sum().backward()
    assert counter.get_total_flops() == 3 * (200 * cost.per_token + 200**2 * cost.per_pair)


def test_a_second_start_does_not_read_the_training_file(job, fast, monkeypatch):
    monkeypatch.delattr(sources, "read")
    assert str(assets.prepare(job).train.folder) == fast.train_folder
