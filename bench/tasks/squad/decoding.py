"""Decodes logits into each window's best span, and the spans into each question's answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.tasks.squad.windows import NULL_POSITION, Integers, Windows

SPAN = np.dtype(
    [("window", "<i8"), ("start", "<i8"), ("end", "<i8"), ("score", "<f8"), ("null_score", "<f8")]
)
NO_SPAN_ODDS = 1e6
"""The null odds of a question for which no candidate span is valid."""


def best_spans(
    windows: Windows,
    indices: Integers,
    logits: tuple[NDArray[Any], NDArray[Any]],
    n_best: int,
    max_answer_length: int,
) -> NDArray[Any]:
    """Pair each window's `n_best` starts with its `n_best` ends, and keep the best valid pair."""
    first = windows.context_starts(indices)[:, None]
    positions = np.arange(logits[0].shape[1])
    in_context = (positions >= first) & (
        positions < first + windows.rows[indices]["context_length"][:, None]
    )
    masked = [np.where(in_context, side.astype(np.float64), -np.inf) for side in logits]
    starts, ends = (np.argsort(-side, axis=1, kind="stable")[:, :n_best] for side in masked)
    scores = (
        np.take_along_axis(masked[0], starts, 1)[:, :, None]
        + np.take_along_axis(masked[1], ends, 1)[:, None, :]
    )
    lengths = ends[:, None, :] - starts[:, :, None] + 1
    scores[(lengths < 1) | (lengths > max_answer_length)] = -np.inf
    rows = np.arange(len(indices))
    best_start, best_end = np.divmod(scores.reshape(len(rows), -1).argmax(1), ends.shape[1])
    spans = np.empty(len(rows), SPAN)
    spans["window"] = indices
    spans["start"], spans["end"] = starts[rows, best_start], ends[rows, best_end]
    spans["score"] = scores[rows, best_start, best_end]
    spans["null_score"] = logits[0][:, NULL_POSITION] + logits[1][:, NULL_POSITION]
    return spans


def answers(
    windows: Windows, spans: NDArray[Any], contexts: Sequence[str]
) -> list[tuple[str, float]]:
    """Return each question's best text and its null odds: lowest null score minus span score."""
    spans = np.sort(spans, order="window")
    if not np.array_equal(spans["window"], np.arange(len(windows))):
        raise ValueError(
            f"the ranks returned {len(spans)} results for {len(windows)} evaluation windows, "
            "with some lost or doubled"
        )
    if not np.isfinite(spans["null_score"]).all() or np.isnan(spans["score"]).any():
        raise ValueError("the model's evaluation logits are not finite")
    bounds = np.searchsorted(windows.rows["question"], np.arange(len(contexts) + 1))
    result = []
    for context, first, end in zip(contexts, bounds, bounds[1:], strict=False):
        own = spans[first:end]
        window, start, last, score, _ = own[own["score"].argmax()].tolist()
        if score == -np.inf:
            result.append(("", NO_SPAN_ODDS))
        else:
            text = context[windows.characters(window, start, last)].strip()
            result.append((text, float(own["null_score"].min() - score)))
    return result
