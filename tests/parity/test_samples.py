"""Batches in any layout, and the statistics by which two scripts' own samples are compared."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from bench.observer.given import _replace_target
from bench.observer.replay import Replay, Tape
from bench.observer.samples import Batch
from bench.observer.summaries import form_of, summaries
from bench.parity import own_samples
from bench.wire.as_written import OwnBatch, SampleSummary

DOCUMENTS = st.lists(st.lists(st.integers(1, 40), min_size=2, max_size=9), min_size=2, max_size=6)


def padded(documents, side="right"):
    rows = [torch.tensor(each) for each in documents]
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def packed(documents):
    ids = torch.tensor([[token for each in documents for token in each]])
    places = torch.tensor([[place for each in documents for place in range(len(each))]])
    borders = torch.tensor([0, *np.cumsum([len(each) for each in documents])])
    labels = ids.masked_fill(places == 0, -100)
    return {"labels": labels, "input_ids": ids, "position_ids": places, "cu_seq_lens_q": borders}


def on_the_left(documents):
    return padded(documents, "left")


def digests(batch):
    return [(each.inputs, each.labels) for each in summaries(Batch.of(batch))]


@given(DOCUMENTS, st.sampled_from([packed, on_the_left]))
def test_a_sample_has_the_same_digests_in_any_layout(documents, layout):
    assert digests(layout(documents)) == digests(padded(documents))
    assert len(digests(layout(documents))) == len(documents)


@given(DOCUMENTS, *[st.sampled_from([padded, packed, on_the_left])] * 2)
def test_a_filled_batch_is_what_the_script_would_have_made_of_those_samples(documents, source, own):
    batch = own([[7] * length for length in range(2, 2 + len(documents))])
    samples = [each for row in Batch.of(source(documents)).rows() for each in row]
    Batch.of(batch).fill([samples] if own is packed else [[each] for each in samples])
    for key, expected in own(documents).items():
        if key == "labels" and source is packed:  # no loss uses the label of a first token
            assert ((batch[key] == expected) | (batch[key] == -100)).all()
        else:
            assert torch.equal(batch[key], expected), key


def test_a_replayed_target_keeps_a_shape_that_makes_its_loss_broadcast():
    batch, target = Batch.of(torch.zeros(4, 3)), torch.zeros(4)
    _replace_target(target, torch.zeros(4, 1), torch.arange(4.0), batch, -100)
    assert target.tolist() == [0, 1, 2, 3]


def taped(folder, ranks):
    folder.mkdir()
    for rank, passes in enumerate(ranks):
        tape = Tape()
        for number, batch in enumerate(passes):
            tape.add_pass(number, batch)
        tape.save(folder / f"tape-{rank}.pt")
    return folder


@given(st.sampled_from([(1, 1), (1, 4), (2, 1), (2, 3), (4, 3)]), st.booleans())
def test_a_replay_deals_each_sample_of_a_step_out_once(tmp_path_factory, layout, is_time_first):
    def batch(ids):
        return Batch.of(ids.T.contiguous() if is_time_first else ids.clone(), is_time_first)

    (ranks, passes), folder = layout, tmp_path_factory.mktemp("tapes")
    ids = torch.arange(12 * 5).view(12, 5)
    blank = torch.zeros(12 // ranks // passes, 5, dtype=torch.int64)
    theirs = taped(folder / "theirs", [[batch(ids[:6])], [batch(ids[6:])]])
    own, dealt = taped(folder / "own", [[batch(blank)] * passes] * ranks), []
    for number in range(passes):
        for rank in range(ranks):
            Replay(theirs, own, "model", rank).fill(number, filled := batch(blank))
            dealt.append(filled.fields["input"])
    assert torch.equal(torch.cat(dealt), ids)


def test_figures_of_one_distribution_never_differ_even_if_a_step_shares_its_noise():
    rng = np.random.default_rng(0)
    for _ in range(300):
        step, shared = int(rng.choice([1, 8, 32])), rng.choice([0, 1, 10])
        x, y = (
            rng.normal(size=384) + shared * rng.normal(size=384).repeat(step)[:384] for _ in "xy"
        )
        assert not own_samples.differ(x, y, step)


@pytest.mark.parametrize("change", [lambda x: np.minimum(x, 80), lambda x: x + 30, np.zeros_like])
def test_truncated_shifted_or_blank_figures_differ(change):
    x, y = np.random.default_rng(0).integers(100, size=(2, 384)).astype(float)
    assert own_samples.differ(x, change(y), 16)


def batches(*ranks):
    def batch(step, digests):
        return OwnBatch("model", "", [SampleSummary(int(n), 0, 0, {}) for n in digests], step)

    return [[batch(*each) for each in enumerate(np.reshape(own, (-1, 8)))] for own in ranks]


@given(st.integers(0, 2**32 - 1), st.sampled_from([4, 64, 256, 4096]))
def test_ranks_that_draw_with_replacement_do_not_share_their_rows(seed, rows):
    ranks = np.random.default_rng(seed).integers(rows, size=(2, 256))
    assert own_samples.joined(batches(*ranks), "model").repeated_by is None


def test_stored_figures_do_not_show_which_belong_to_one_sample():
    def stored(order):
        samples = [SampleSummary(0, 0, 0, {"mean": n, "mean label": order[n]}) for n in range(16)]
        return own_samples.joined([[OwnBatch("model", "", samples)]], "model").figures

    assert stored(range(16)) == stored(range(16)[::-1])


def test_ranks_that_each_shuffle_the_whole_stream_share_their_rows():
    ranks = [np.random.default_rng(seed).permutation(1000)[:256] for seed in (0, 1)]
    assert own_samples.joined(batches(*ranks), "model").repeated_by == "ranks"


def random_tensor(seed, shape, dtype, highest):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(highest + 1, shape, generator=generator).to(dtype)


TENSORS = st.builds(
    random_tensor,
    st.integers(0, 99),
    st.lists(st.integers(1, 3), max_size=4),
    st.sampled_from([torch.int64, torch.uint8, torch.bool, torch.bfloat16, torch.complex64]),
    st.integers(0, 3),
)
KEYS = ["input_ids", "attention_mask", "position_ids", "labels", "cu_seq_lens_q", "pixels"]


@settings(max_examples=300)
@given(
    st.dictionaries(st.sampled_from(KEYS), TENSORS) | st.lists(TENSORS, max_size=3), st.booleans()
)
def test_any_batch_can_be_summed_up(nested, is_time_first):
    """Every script's batches come here, whatever they hold."""
    if batch := Batch.of(nested, is_time_first):
        found = list(summaries(batch.copy()))
        assert all(np.isfinite([*each.figures.values()]).all() for each in found)
        assert form_of(batch).endswith("labels")
