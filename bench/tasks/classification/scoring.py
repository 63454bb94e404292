"""Accuracy, F1 and the Matthews correlation, from a confusion matrix."""

import numpy as np
from numpy.typing import ArrayLike


def score(predictions: ArrayLike, labels: ArrayLike, classes: int) -> dict[str, float]:
    """F1 is the second class's where there are two, and else the mean over those that occur."""
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (np.asarray(labels), np.asarray(predictions)), 1)
    true, said, hits = confusion.sum(1), confusion.sum(0), confusion.diagonal()
    total = true.sum()
    each_f1 = 2 * hits / np.maximum(true + said, 1)
    spread = np.sqrt((total**2 - true @ true) * (total**2 - said @ said))
    return {
        "matthews_correlation": float((hits.sum() * total - true @ said) / spread)
        if spread
        else 0.0,
        "accuracy": float(hits.sum() / total),
        "f1": float(each_f1[1] if classes == 2 else each_f1[true + said > 0].mean()),
    }
