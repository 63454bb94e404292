"""The observer's instruments, on models in this process."""

import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.observer import draws, texts, weights
from bench.observer.averages import Averages
from bench.observer.frameworks import transformers
from bench.observer.layers import Layers
from bench.observer.model import Model
from bench.observer.sharding.parameters import Held
from bench.observer.weight_files import draft_of
from bench.parity.checks.text import differing_row
from bench.parity.evidence import Evidence, Pair
from bench.wire.observed import ByLayer, Observation, ObservedStep, Text
from tests.made_up import probe


def attention(**sizes):
    parts = {name: nn.Linear(8, rows) for name, rows in sizes.items()}
    return dict(nn.ModuleDict({"attn": nn.ModuleDict(parts)}).named_parameters())


@given(st.integers(1, 8), st.integers(1, 8), st.booleans())
def test_fused_and_split_projections_get_the_same_weights(tmp_path_factory, q, kv, fused_first):
    file = tmp_path_factory.mktemp("weights") / "weights"
    fused, split = attention(qkv=q + 2 * kv), attention(k=kv, v=kv, q=q)
    first, second = (fused, split) if fused_first else (split, fused)
    for own in (first, second):
        shared = weights.Weights({name: Held(p) for name, p in own.items()}, file, Observation())
        shared.share(is_first_rank=True)
        if shared.is_baseline:
            draft_of(file).rename(file)
    assert shared.named.keys() == first.keys()
    for kind in ("weight", "bias"):
        parts = [split[f"attn.{name}.{kind}"] for name in "qkv"]
        assert torch.equal(torch.cat(parts), fused[f"attn.qkv.{kind}"])


def by_layer(module, inputs, file):
    found, is_first = ByLayer(ObservedStep()), not file.exists()
    layers = Layers(Model([], module), {}, file, is_first, found)
    output = module(inputs)
    layers.end_pass(None, None)
    layers.end_step()
    if is_first:
        draft_of(file).rename(file)
    return found, output


def test_a_gap_is_blamed_on_its_own_module_and_goes_no_further(tmp_path):
    first = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1), nn.Linear(8, 8), nn.Tanh())
    second, inputs = copy.deepcopy(first), torch.randn(16, 8)
    second[1].negative_slope = 0.12
    _, expected = by_layer(first, inputs, tmp_path / "layers.pt")
    found, output = by_layer(second, inputs, tmp_path / "layers.pt")
    assert [*found.gaps] == ["1"]
    assert found.is_whole
    assert torch.equal(output, expected)
    output.sum().backward()
    assert second[0].weight.grad.any()


def test_padded_rows_are_compared_with_the_same_tokens_packed(tmp_path):
    first = nn.Sequential(nn.Embedding(9, 8, padding_idx=0), nn.LeakyReLU(0.1), nn.Linear(8, 8))
    second, padded = copy.deepcopy(first), torch.tensor([[1, 2, 0], [3, 4, 5]])
    second[1].negative_slope = 0.12
    _, expected = by_layer(first, padded, tmp_path / "layers.pt")
    found, output = by_layer(second, padded[padded > 0][None], tmp_path / "layers.pt")
    assert ([*found.gaps][:1], found.is_whole) == (["1"], True)
    assert torch.equal(output[0], expected[padded > 0])


def test_a_checkpointed_block_can_be_recomputed_after_its_outputs_were_replaced(tmp_path):
    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=False)

    first = Checkpointed(nn.Linear(8, 8), nn.LeakyReLU(0.1), nn.Linear(8, 8))
    second, inputs = copy.deepcopy(first), torch.randn(16, 8)
    second[1].negative_slope = 0.12
    by_layer(first, inputs, tmp_path / "layers.pt")
    by_layer(second, inputs, tmp_path / "layers.pt")[1].sum().backward()
    assert second[0].weight.grad.any()


def test_layers_are_not_compared_on_other_rows(tmp_path):
    first = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    second = copy.deepcopy(first)
    by_layer(first, torch.randn(16, 8), tmp_path / "layers.pt")
    found, _ = by_layer(second, torch.randn(16, 8), tmp_path / "layers.pt")
    assert (found.compared, found.gaps, found.is_whole) == (0, {}, False)


def test_an_average_is_found_wherever_it_is_kept_and_a_snapshot_is_none():
    weight = nn.Parameter(torch.randn(7, 13))
    averages, kept = Averages([weight]), {"frozen": weight.detach().clone()}
    kept["average"] = weight.detach().clone()
    for step in range(8):
        averages.note_weights()
        if step == 4:
            kept["best"] = weight.detach().clone()
        weight.data += 0.01
        kept["average"] = 0.9 * kept["average"] + 0.1 * weight.detach()
    lag = sum(0.9**n for n in range(1, 9))
    assert averages.progress([]) == [pytest.approx((8 - lag) / 8, rel=1e-3)]


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (np.random.default_rng(0), lambda own: own.random()),
        (random.Random(0), lambda own: own.random()),
        (torch.Generator(), lambda own: torch.rand(1, generator=own)),
    ],
)
def test_a_draw_from_a_data_sets_own_generator_is_noticed_and_can_be_seeded(generator, draw):
    dataset = torch.utils.data.Subset([], [])
    dataset.transforms = [nn.Identity(), generator]
    found = draws.generators_in(dataset)
    before = draws.states(found)
    assert not draws.drawn_from(before, draws.states(found))
    draw(generator)
    assert len(draws.drawn_from(before, after := draws.states(found))) == 1
    numbers = set()
    for _ in range(2):
        with draws.seeded(3, found):
            numbers.add(float(draw(generator)))
    assert len(numbers) == 1
    assert draws.states(found) == after


def test_a_differing_row_is_shown_decoded_with_its_labels(monkeypatch):
    words = ["<pad>", "User:", "Question:", "why", "because"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    monkeypatch.setattr(transformers, "tokenizer", lambda: tokenizer)
    same, padded = Text([3, 4], [-100, 4]), Text([3, 4, 0], [-100, 4, -100], [1, 1, 0])
    assert texts.first_that_differs([same], [padded]) == []
    first, second = (Text([template, 3, 4], [-100, -100, 4]) for template in (1, 2))
    found = ByLayer(ObservedStep(), texts=texts.first_that_differs([same, first], [padded, second]))
    probes = [probe().model_copy(update={"observed": Observation(by_layer=found)})]
    row = differing_row(Pair(Evidence("a"), Evidence("b", probes)))
    assert "'Question: why [because]' in b, and 'User: why [because]' in a" in row.text
