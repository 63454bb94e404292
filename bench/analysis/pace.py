"""Finds the rhythm of an arm's timed steps: which are always slow, and whether they grow."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bench.analysis.steps import Steps
from bench.store.events import RankEvents

SLOW_STEP = 1.5
"""A step is slow if it takes this many times as long as those around it."""
_NEIGHBOURS = 15
_LEAST_SHARE = 0.02
"""Slow steps that cost less of the whole time than this do not matter."""
_IRREGULAR_SHARE = 0.15
"""Slow steps that fall elsewhere in each launch are noise, unless they always cost this much."""
_GROWTH = 1.2
_FEWEST_FOR_GROWTH = 20


@dataclass(frozen=True)
class Pace:
    """The timed steps of one launch."""

    numbers: NDArray[np.int64]
    seconds: NDArray[np.float64]
    data_seconds: NDArray[np.float64]
    """The longest that any rank waited for its loader."""

    @classmethod
    def of(cls, steps: Steps, ranks: Sequence[RankEvents]) -> "Pace | None":
        if not steps.mean_seconds:
            return None
        seconds = steps.seconds[steps.timed]
        data = np.max([rank.steps["data_seconds"][: len(steps)] for rank in ranks], axis=0)
        return cls(
            steps.table["step"][steps.timed], seconds, np.minimum(data[steps.timed], seconds)
        )

    @property
    def mean_seconds(self) -> float:
        return float(self.seconds.mean())

    @property
    def is_slow(self) -> NDArray[np.bool_]:
        """The neighbours are the measure, so that a machine's drift makes no step slow."""
        around = np.pad(self.seconds, _NEIGHBOURS // 2, "symmetric")
        usual = np.median(sliding_window_view(around, _NEIGHBOURS), axis=1)
        slow: NDArray[np.bool_] = self.seconds > SLOW_STEP * usual
        return slow if not slow.all() else ~slow

    def quarters(self) -> list[float]:
        return [float(np.median(part)) for part in np.array_split(self.seconds, 4)]


@dataclass(frozen=True)
class Rhythm:
    """What all of an arm's launches have in common."""

    slow_steps: list[int]
    """Those that are slow in most launches."""
    has_slow_steps: bool
    """Whether they matter, even if they come at other steps each time."""
    slow_step_seconds: float
    """How much longer than the others a slow step takes."""
    growth: tuple[float, float] | None
    """The time of an early step and of a late one, if it rises throughout every launch."""

    @classmethod
    def of(cls, paces: Sequence[Pace]) -> "Rhythm":
        masks = [pace.is_slow for pace in paces]
        pairs = list(zip(paces, masks, strict=True))
        votes = Counter(number for pace, slow in pairs for number in pace.numbers[slow].tolist())
        common = sorted(
            number
            for number, count in votes.items()
            if 2 * count > sum(number <= pace.numbers[-1] for pace in paces) and count > 1
        )
        common = sorted(votes) if len(paces) == 1 else common
        is_common = [np.isin(pace.numbers, common) for pace in paces]
        regular = median(map(_share, paces, masks, is_common))
        irregular = min(map(_share, paces, masks, masks))
        chosen = is_common if regular >= _LEAST_SHARE else masks
        excess = np.concatenate(list(map(_excess, paces, masks, chosen)))
        return cls(
            slow_steps=common if regular >= _LEAST_SHARE else [],
            has_slow_steps=regular >= _LEAST_SHARE or irregular >= _IRREGULAR_SHARE,
            slow_step_seconds=float(excess.mean()) if len(excess) else 0.0,
            growth=_growth(paces),
        )

    @property
    def period(self) -> int | None:
        """The number of steps from one slow step to the next, if that is nearly always the same."""
        gaps = Counter(np.diff(self.slow_steps).tolist()).most_common(1)
        return gaps[0][0] if gaps and gaps[0][1] >= 0.7 * (len(self.slow_steps) - 1) else None


def _excess(pace: Pace, slow: NDArray[np.bool_], chosen: NDArray[np.bool_]) -> NDArray[np.float64]:
    excess: NDArray[np.float64] = pace.seconds[chosen] - pace.seconds[~slow].mean()
    return excess


def _share(pace: Pace, slow: NDArray[np.bool_], chosen: NDArray[np.bool_]) -> float:
    return float(_excess(pace, slow, chosen).sum() / pace.seconds.sum())


def _growth(paces: Sequence[Pace]) -> tuple[float, float] | None:
    quarters = [pace.quarters() for pace in paces if len(pace.seconds) >= _FEWEST_FOR_GROWTH]
    if not quarters or any(each[-1] < _GROWTH * each[0] for each in quarters):
        return None
    if len(quarters) == 1 and quarters[0] != sorted(quarters[0]):
        return None  # one launch's drift is more likely
    return fmean(each[0] for each in quarters), fmean(each[-1] for each in quarters)
