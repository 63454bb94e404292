"""Measuring and replacing a tensor by its shards gives what the whole tensor would."""

import shutil
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.observer import weight_files
from bench.observer.forward import set_tf32
from bench.observer.sharding.dtensor import Peers
from bench.observer.sharding.shard import Shard
from bench.observer.sketch import sketch, statistics, thinned
from bench.observer.updates import Update
from bench.observer.weight_files import Stored, WeightFiles

SIZES = st.sampled_from([1, 15, 16_411, 70_001, 1_100_000])
CUTS = st.lists(st.floats(0, 1), max_size=3)


def values(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(count))


def in_shards(whole, cuts):
    edges = [0, *sorted(int(len(whole) * each) for each in cuts), len(whole)]
    return [Shard(whole[first:end], first) for first, end in pairwise(edges)]


@given(SIZES, CUTS)
def test_shards_add_up_to_the_whole(count, cuts):
    shards = in_shards(whole := values(count), cuts)
    assert sketch(shards) == pytest.approx(sketch(whole), rel=1e-6)
    assert sketch(whole)[0] == pytest.approx(float(whole.double().norm()), rel=1e-6)
    assert torch.equal(thinned(shards, count), whole[:: count // 2**16 + 1])
    expected = [float(whole.double().mean()), float(whole.double().std(correction=0))]
    assert statistics(shards, count)[:2] == pytest.approx(expected, rel=1e-6)


def test_a_sketch_is_what_earlier_releases_stored():
    assert sketch(torch.arange(5_000_000) % 7 - 3.0) == pytest.approx(
        [4472.135, -5231.738, -19.19635]
    )


@given(st.integers(1, 5000), CUTS, CUTS)
def test_weights_are_read_in_other_shards_than_they_were_written_in(tmp_path_factory, count, a, b):
    files, found = WeightFiles(tmp_path_factory.mktemp("weights")), torch.zeros(count)
    for shard in in_shards(values(count).bfloat16(), a):
        files.write("weight", shard)
    for shard in in_shards(found, b):
        files.read("weight", Stored((count,), "bfloat16"), shard)
    assert torch.equal(found, values(count).bfloat16().float())


def test_weights_that_the_disk_cannot_hold_are_refused_before_any_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "refuse", pytest.fail)
    too_many = shutil.disk_usage(tmp_path).total
    with pytest.raises(pytest.fail.Exception, match=r"GiB are free.*TMPDIR"):
        WeightFiles(tmp_path / "weights").write_index({"weight": Stored((too_many,), "float32")})
    assert not [*tmp_path.glob("weights/*")]


@pytest.mark.parametrize(
    ("peers", "data_ranks", "firsts"),
    [
        (Peers(2, 1), [0, 0, 1, 1, 2, 2], [0, 0, 2, 2, 4, 4]),
        (Peers(2, 3), [0, 1, 2, 0, 1, 2], [0, 1, 2, 0, 1, 2]),
    ],
)
def test_ranks_that_share_each_layer_need_the_same_rows(peers, data_ranks, firsts):
    assert [peers.data_rank(rank) for rank in range(6)] == data_ranks
    assert [peers.first(rank) for rank in range(6)] == firsts


def test_tf32_is_recorded_and_switched_off_however_the_script_switched_it_on():
    backends = torch.backends
    backends.fp32_precision = "tf32"  # as the Trainer does
    try:
        assert set_tf32(False)
        each = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        assert {backend.fp32_precision for backend in each} == {"ieee"}
    finally:
        backends.fp32_precision = "none"


def test_the_state_of_an_8_bit_optimizer_is_found():
    optimizer = torch.optim.SGD([weight := torch.zeros(4)])
    optimizer.state[weight] = {"state1": torch.ones(4, dtype=torch.uint8), "qmap1": torch.ones(256)}
    assert [each.dtype for each in Update(optimizer).moments()] == [torch.uint8]
