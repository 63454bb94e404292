"""Packed against padded, LoRA, and the count of operations, on tiny models of every known type."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from bench.jobs.load import read_job
from bench.wire.architectures import DECODERS, ENCODERS, packing_obstacle
from bench.worker import lora, packing, recipe, sharing, tensor_files
from bench.worker.arithmetic import arithmetic
from bench.worker.faults import TaskError

LENGTHS = np.array([5, 12, 2, 9])
JOB = read_job("smoke").checked().values() | {"max_length": 16}


def tiny(kind, **settings):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 8, "hidden_dim": 8, "pad_token_id": 1}
    if kind in DECODERS:
        sizes |= {"use_cache": False}
    if kind in DECODERS and not kind.startswith("gpt"):
        sizes |= {"num_key_value_heads": 1, "head_dim": 8}
    auto = "AutoModelForCausalLM" if kind in DECODERS else "AutoModelForSequenceClassification"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.3)
    attention = recipe.attention(JOB | settings)
    model = getattr(transformers, auto).from_config(config, attn_implementation=attention)
    recipe.apply_settings(model, JOB | settings)
    return model.eval()


def batch(lengths=LENGTHS, packed=False, sizes=()):
    mask = torch.arange(lengths.max()) < torch.tensor(lengths)[:, None]
    ids = torch.randint(2, 50, mask.shape, generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids.where(mask, 1), "attention_mask": mask.long()}
    return inputs | (packing.inputs(lengths, lengths.max(), sizes) if packed else {})


def outputs(model, inputs):
    logits = model(**inputs).logits
    return logits * inputs["attention_mask"][..., None] if logits.ndim == 3 else logits


@pytest.mark.parametrize("kind", ENCODERS + DECODERS)
def test_packing_changes_no_output_and_no_gradient_and_keeps_samples_apart(kind):
    padded, packed = tiny(kind), tiny(kind, padding="packed")
    inputs = batch(packed=True, sizes=[8, 40])
    before, right = outputs(packed, inputs), outputs(padded, batch())
    torch.testing.assert_close(before, right, atol=1e-4, rtol=1e-4)
    (before.square().mean() + right.square().mean()).backward()
    gradients = ([each.grad for each in model.parameters()] for model in (packed, padded))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    inputs["input_ids"][1, :12] = 7
    after = outputs(packed, inputs)
    assert torch.equal(after[[0, 2, 3]], before[[0, 2, 3]]) and not torch.equal(after, before)


def test_packed_attention_keeps_its_dropout():
    model = tiny("llama", padding="packed").train()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    assert not torch.equal(*(outputs(model, batch(packed=True)) for _ in range(2)))


def test_the_gpus_kernel_takes_our_arguments():
    """Only shapes can be checked without a GPU."""
    rows = torch.empty(28, 2, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
    ends = torch.empty(5, dtype=torch.int32, device="meta")
    packing.flash_attention(rows, rows, rows, ends, 16, 0.1, True, None).sum().backward()
    assert rows.grad.shape == rows.shape


def test_what_packing_would_change_is_refused():
    assert "its type is mamba" in packing_obstacle({"model_type": "mamba"}, 512)
    windowed = {"model_type": "mistral", "sliding_window": 256}
    assert "sliding window" in packing_obstacle(windowed, 512)
    assert packing_obstacle(windowed, 256) is None


@given(st.lists(st.integers(1, 512), min_size=8, max_size=48), st.integers(1, 2), st.integers(1, 4))
def test_packed_micro_batches_hold_each_sample_once_and_keep_their_sizes(lengths, ranks, passes):
    lengths = np.array(lengths[: len(lengths) // 2 * 2])
    shares = sharing.by_total_length(lengths, ranks, passes)
    plain = sharing.in_order(len(lengths), ranks, passes)
    assert [[*map(len, own)] for own in shares] == [[*map(len, own)] for own in plain]
    assert sorted(np.concatenate([np.concatenate(own) for own in shares])) == [*range(len(lengths))]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "roberta"])
def test_lora_trains_adapters_and_heads_and_merges_into_a_plain_model(kind):
    model, plain = tiny(kind, lora_rank=2), tiny(kind)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    heads = {name.partition(".")[0] for name in trained if "lora_" not in name}
    assert heads == ({"classifier"} if kind == "roberta" else set())
    torch.testing.assert_close(outputs(model, batch()), outputs(plain, batch()))
    for each in trained.values():
        each.data.normal_(0, 0.1)
    merged = dict(lora.merged(dict(model.named_parameters()), model))
    assert merged.keys() == dict(plain.named_parameters()).keys()
    plain.load_state_dict(merged, strict=False)
    torch.testing.assert_close(outputs(model, batch()), outputs(plain, batch()), atol=1e-3, rtol=0)


def test_a_lora_target_must_be_a_linear_layer():
    with pytest.raises(TaskError, match=r"no linear layer named 'norm'\. Choose from down_proj"):
        tiny("llama", lora_rank=2, lora_targets="q_proj,norm")


@pytest.mark.parametrize("rank", [0, 4])
def test_a_decoders_operations_are_what_torch_counts(rank):
    model, inputs = tiny("llama", lora_rank=rank, attention="eager"), batch(np.array([12, 12]))
    model.enable_input_require_grads()  # the count ignores that the first layer could spare this
    with FlopCounterMode(display=False) as counter:
        model(**inputs).logits.sum().backward()
    cost = arithmetic(model)
    ours = 24 * (cost.per_token + cost.per_scored_token) + 2 * 12**2 * cost.per_pair
    assert counter.get_total_flops() == pytest.approx(ours, 0.005)


def test_tensors_come_back_from_their_pieces_and_a_failed_write_takes_them_all(tmp_path):
    tensors = {str(number): torch.full((10,), float(number)) for number in range(5)}
    files = tensor_files.write(tmp_path / "model.safetensors", tensors.items(), 80)
    assert len(set(files.values())) == 3
    torch.testing.assert_close(dict(tensor_files.read(tmp_path / "model.safetensors")), tensors)
    remaining = iter(tensors.items())
    with pytest.raises(OSError):
        tensor_files.write(tmp_path / "missing/model.safetensors", remaining, 80)
    assert not list(remaining)
