"""Runs a model's layers on a micro-batch's samples laid end to end, with no padding between them.

Tasks still see padded inputs and outputs. Only the body of the model, which holds the layers, gets
the packed row, and its attention is told where each sample ends.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from bench.wire.architectures import is_plain_encoder

SOURCES = "packed_sources"
"""The model input that gives, for each packed token, its place in the flattened padded batch."""
_PLACES, _ENDS, _NAME = "packed_places", "packed_ends", "bench_packed"


def inputs(
    lengths: NDArray[np.int64], width: int, sizes: Sequence[int] = ()
) -> dict[str, torch.Tensor]:
    """Returns the further model inputs of a packed batch. Its length is rounded up to one of
    `sizes`, with filler that forms samples of its own and that no output is taken from."""
    real = (np.arange(width) < lengths[:, None]).ravel()
    total = int(lengths.sum())
    size = min((each for each in sizes if each >= total), default=total)
    # The number of ends depends on nothing but the number of samples, so some spans are empty.
    filler: Any = np.linspace(total, size, len(lengths) + 1)[1:].round() if sizes else []
    arrays = {
        SOURCES: np.pad(np.flatnonzero(real), (0, size - total)),
        _PLACES: (real.cumsum() - 1).reshape(len(lengths), width),
        _ENDS: np.concatenate([[0], lengths.cumsum(), filler]).astype(np.int32),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def enable(model: Any, max_length: int, compiled: bool) -> None:
    base, is_encoder = model.base_model, is_plain_encoder(model.config.to_dict())
    body = (getattr(base, "encoder", None) or base.transformer) if is_encoder else base
    transformers.AttentionInterface.register(_NAME, _attention)
    model.config._attn_implementation = _NAME
    body.forward = _packed(body.forward, "hidden_states" if is_encoder else "input_ids", max_length)
    if compiled:
        # All layers share one graph, and that serves every length. What lies outside them keeps
        # its padded shapes, which change with each batch, and is left uncompiled.
        for layer in next(m for m in body.modules() if isinstance(m, torch.nn.ModuleList)):
            layer.compile(dynamic=True)
        model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())


def _packed(forward: Callable[..., Any], first: str, max_length: int) -> Callable[..., Any]:
    def packed_forward(*arguments: Any, **named: Any) -> Any:
        padded = arguments[0] if arguments else named.pop(first)
        sources, places = named.pop(SOURCES), named.pop(_PLACES)
        positions = sources[None] % places.shape[1] if first == "input_ids" else None
        row = padded.flatten(0, 1).index_select(0, sources)[None]
        named |= {"attention_mask": None, "position_ids": positions, "max_length_q": max_length}
        outputs = forward(**{first: row}, **named)
        hidden = outputs.last_hidden_state[0].index_select(0, places.flatten())
        outputs["last_hidden_state"] = hidden.unflatten(0, places.shape)
        return outputs

    return packed_forward


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **named: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width)."""
    if (shared_by := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(shared_by, 1) for each in (key, value))
    ends, causal = named[_ENDS], bool(module.is_causal)
    if not _has_flash_kernel(value):
        return _sample_by_sample(query, key, value, ends, dropout, causal, scaling), None
    rows = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    return flash_attention(*rows, ends, named["max_length_q"], dropout, causal, scaling)[None], None


def _has_flash_kernel(value: torch.Tensor) -> bool:
    fits = value.dtype != torch.float32 and value.shape[-1] % 8 == 0 and value.shape[-1] <= 192
    return value.is_cuda and fits and torch.cuda.get_device_capability(value.device)[0] >= 8


def flash_attention(*arguments: Any) -> torch.Tensor:
    """This private operator is torch's only one that takes both cumulative lengths and dropout."""
    query, key, value, ends, longest, dropout, causal, scale = arguments
    output: torch.Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, ends, ends, longest, longest, dropout, causal, False, scale=scale
    )[0]
    return output


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _sample_by_sample(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    ends: torch.Tensor,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    lengths = [length for length in ends.diff().tolist() if length]
    samples = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = (attend(q, k, v, None, dropout, causal, scale=scale) for q, k, v in samples)
    return torch.cat([each.transpose(1, 2) for each in outputs], 1)
