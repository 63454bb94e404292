"""Sums each sample up in three digests and a few figures."""

import functools
import math
import zlib
from collections.abc import Iterator

import torch

from bench.observer.samples import (
    INPUT,
    LABELS,
    MASK,
    POSITIONS,
    TARGET,
    Batch,
    Sample,
    is_filler,
    padding_token,
)
from bench.wire.as_written import PATTERN, SampleSummary
from bench.wire.observed import IGNORED_LABEL

_MOST_VALUES = 2048
_MOST_CHANNELS = 4
_AFTER_THE_LABELS = "number of tokens after the last label"


def summaries(batch: Batch) -> Iterator[SampleSummary]:
    fields = batch.fields
    keys = _label_keys(batch)
    is_text = batch.is_text
    padding = padding_token(fields[INPUT]) if is_text and MASK not in fields else None
    for row in batch.rows():
        for sample in (each for each in row if not is_filler(each, row)):
            found = _of_text(sample, keys, padding) if is_text else _of_values(sample, keys)
            if MASK not in fields and POSITIONS not in fields:  # those may be padding
                found.figures.pop(_AFTER_THE_LABELS, None)
            for key in sample.keys() - {INPUT, POSITIONS, *keys}:
                if not key.startswith("#") and not LABELS.search(key):
                    found.figures[f"mean of {key}"] = _mean(_values(sample[key]))
            found.figures = {key: _coarse(value) for key, value in found.figures.items()}
            yield found


def form_of(batch: Batch) -> str:
    """Samples only have the same digests in batches of the same form."""
    inputs = batch.fields[INPUT]
    kind = str(inputs.dtype).removeprefix("torch.") if inputs.is_floating_point() else "tokens"
    return f"{kind} {'with' if _label_keys(batch) else 'without'} labels"


def _label_keys(batch: Batch) -> list[str]:
    """The loss function's own targets are the surest, and then whatever is named like them."""
    keys = [key for key in batch.fields if key not in (INPUT, MASK, POSITIONS)]
    targets = [key for key in keys if key.startswith(f"{TARGET} ")]
    named = [key for key in keys if LABELS.search(key) or key.endswith("_positions")]
    return targets or named or [key for key in keys if key.startswith("#")]


def _of_text(sample: Sample, keys: list[str], padding: int | None) -> SampleSummary:
    ids, labels = sample[INPUT].tolist(), _labels(sample, keys)
    figures: dict[str, float] = {}
    if len(keys) == 1 and sample[keys[0]].shape == sample[INPUT].shape:
        labels = sample[keys[0]].tolist()
        is_unshifted = all(
            label in (token, IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)
        )
        if is_unshifted and not keys[0].startswith(f"{TARGET} "):  # the model will shift them
            labels = [*labels[1:], IGNORED_LABEL]
        places = [at for at, label in enumerate(labels) if label != IGNORED_LABEL]
        is_next = [labels[at] == ids[at + 1] for at in places if places[-1] > at]
        figures["share of labels that are the next token"] = _mean(is_next)
        figures[_AFTER_THE_LABELS] = len(ids) - 1 - max(places, default=0)
        # What follows the last label may be padding that no mask marks.
        ids, labels = ids[: places[-1] + 1] if places else ids[:1], [labels[at] for at in places]
        figures["number of tokens without a label"] = len(ids) - len(places)
    else:
        while len(ids) > 1 and ids[-1] == padding:
            ids.pop()
    figures |= {"length": len(ids), "mean token id": _mean(ids)}
    figures |= {"first token": _scrambled(ids[0]), "last token": _scrambled(ids[-1])}
    if POSITIONS in sample:
        figures["first position"] = float(sample[POSITIONS].flatten()[0])
    return _with_labels(_digest(ids), _digest(sorted(ids)), labels, figures)


def _of_values(sample: Sample, keys: list[str]) -> SampleSummary:
    whole = sample[INPUT].double().nan_to_num(0, 0, 0)
    flat = whole.flatten()
    mean, spread, length = float(flat.mean()), float(flat.std(correction=0)), float(flat.norm())
    centred = (whole - mean) / (spread or 1)
    figures = {"size": len(flat), "mean": mean, "standard deviation": spread}
    if whole.ndim and whole.shape[-1] > 1:
        figures["difference between neighbours"] = float(centred.diff().abs().mean())
    if whole.ndim == 3 and len(whole) <= _MOST_CHANNELS:
        means = centred.flatten(1).mean(1).tolist()
        figures |= {f"relative mean of channel {n}": each for n, each in enumerate(means)}
    some = _sampled(flat).double()
    patterns = (some @ _patterns()[: len(some)] / (float(some.norm()) or 1)).tolist()
    figures |= {f"{PATTERN} {number}": each for number, each in enumerate(patterns)}
    for target in (sample[key].double() for key in keys[:1] if sample[key].shape == whole.shape):
        likeness = torch.cosine_similarity(flat, target.flatten(), dim=0)
        figures["cosine between the input and its labels"] = float(likeness)
    # Rounding may move one of these over a boundary, so there are as few as will tell rows apart.
    values = [_coarse(length), round(mean / (spread or 1), 3) + 0.0, _coarse(float(flat.max()))]
    digest = _digest([_coarse(length), *(round(each, 3) + 0.0 for each in patterns[:2])])
    return _with_labels(digest, _digest(values), _labels(sample, keys), figures)


@functools.cache
def _patterns() -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(_MOST_VALUES, 4, generator=generator, dtype=torch.float64, device="cpu")


def _with_labels(
    inputs: int, values: int, labels: list[float], figures: dict[str, float]
) -> SampleSummary:
    figures |= {"number of labels": len(labels), "mean label": _mean(labels)}
    is_exact = all(map(math.isfinite, labels)) and all(each == int(each) for each in labels)
    essence = [*map(int, labels)] if is_exact else [_coarse(math.hypot(*labels))]
    return SampleSummary(inputs, _digest(essence), values, figures)


def _labels(sample: Sample, keys: list[str]) -> list[float]:
    return [each for key in keys for each in _values(sample[key]) if each != IGNORED_LABEL]


def _sampled(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.flatten()
    return flat[:: len(flat) // _MOST_VALUES + 1].float().nan_to_num(0, 0, 0)


def _values(tensor: torch.Tensor) -> list[float]:
    values: list[float] = [float(tensor)] if not tensor.ndim else _sampled(tensor).tolist()
    return values


def _mean(values: list[float] | list[bool]) -> float:
    return sum(values) / len(values) if values else 0.0


def _coarse(value: float) -> float:
    """Four digits hide the rounding by which honest pipelines differ."""
    return float(f"{value:.4g}") if math.isfinite(value) else 0.0


def _scrambled(token: int) -> int:
    return _digest([token]) % 1000


def _digest(values: list[int] | list[float]) -> int:
    return zlib.crc32(repr(values).encode())
