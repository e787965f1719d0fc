"""The element-wise test that every result must pass.

An element is right if |error| <= tolerance * (|reference| + scale), where the scale is the root
mean square of the reference. The rounding of the type that it is stored in comes on top.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gfxtune_runtime.dtypes import Array

AVERAGE_SHARE = 1 / 4
"""Of the tolerance, what the average element may use. Rounding errors scatter, so the tolerance
must allow for the largest of millions; a wrong factor or a lost term shifts every element."""
NEAR_MISS_SHARE, NEAR_MISS_FACTOR = 1 / 2000, 5
"""So many of a model's results may miss the tolerance, and by so much."""
TIPPED_SHARE = 1 / 2000
"""Of the results of a model with a floor or a comparison, so many may fall the other way."""
MASKED_BELOW = -1e3
"""What is added to a score to mask it is lower than this."""

_MASK_GAP = 20
_AVERAGED_AT_LEAST, _AVERAGED_AT_MOST = 64, 1 << 14
_LARGEST = float(np.finfo(np.float32).max)
_CHUNK = 1 << 18
_threads = ThreadPoolExecutor(4)


def scale_of(reference: Array) -> float:
    """The root mean square, but for infinities and masked scores, which would drown the rest."""
    values = reference.astype(np.float64, copy=False).ravel()
    if not (values.min(initial=0) > MASKED_BELOW and values.max(initial=0) <= _LARGEST):
        values = values[np.abs(values) <= _LARGEST]
        is_masked = values <= MASKED_BELOW
        others = values[~is_masked]
        if _MASK_GAP * np.abs(others).max(initial=0) < -values[is_masked].max(initial=-np.inf):
            values = others
    return float(np.sqrt(values @ values / max(values.size, 1)))


class Expected:
    """The range that each element of a flat result must lie in."""

    def __init__(
        self,
        reference: Array,
        tolerance: float,
        dtype: str,
        hull: tuple[Array, Array] | None = None,
    ) -> None:
        """`hull` has the lowest and highest results that rounding errors could tip it to."""
        self.low, self.high = hull or (reference, reference)
        self._averaged = np.empty(0, np.int64)
        if "float" not in dtype:
            self.low, self.high = self.low.astype(dtype), self.high.astype(dtype)
            return
        with np.errstate(all="ignore"):
            slack = np.abs(reference).astype(np.float64, copy=False)
            slack[~np.isfinite(slack)] = 0
            slack += scale_of(reference)
            slack *= tolerance
            # Rounding keeps order, so this allows for it exactly, overflow included.
            self.low = (self.low - slack).astype(dtype).astype(np.float32, copy=False)
            self.high = (self.high + slack).astype(dtype).astype(np.float32, copy=False)
        if hull is None and reference.size >= _AVERAGED_AT_LEAST:
            step = reference.size // _AVERAGED_AT_MOST | 1
            self._averaged = np.arange(0, reference.size, step)

    def wrong_elements(self, result: Array) -> Array:
        def among(start: int) -> Array:
            low, high, values = (
                array[start : start + _CHUNK] for array in (self.low, self.high, result)
            )
            values = values.astype(low.dtype, copy=False)
            wrong = np.flatnonzero(~((values >= low) & (values <= high)))
            both_nan = (values[wrong] != values[wrong]) & (low[wrong] != low[wrong])
            return np.asarray(start + wrong[~both_nan])

        each = _threads.map if result.size > 2 * _CHUNK else map
        return np.concatenate(list(each(among, range(0, result.size, _CHUNK))))

    def describe(self, result: Array, wrong: Array) -> str:
        at = wrong[0]
        wanted = (
            self.low[at] if result.dtype.kind in "iub" else self.low[at] / 2 + self.high[at] / 2
        )
        first = f"element {at} is {result[at]}, not {wanted:.7g}"
        return f"{wrong.size} of {result.size} elements are wrong: {first}"

    def drift(self, result: Array, only: Array | None = None) -> str | None:
        """Says so if the elements use too much of their tolerance on average."""
        at = self._averaged if only is None else self._averaged[only[self._averaged]]
        low, high = self.low[at].astype(np.float64), self.high[at].astype(np.float64)
        with np.errstate(all="ignore"):
            shares = (2 * result[at].astype(np.float64) - low - high) / (high - low)
        shares = shares[np.isfinite(shares)].clip(-1, 1)
        if shares.size < _AVERAGED_AT_LEAST:
            return None
        share = np.sqrt(np.mean(shares**2))
        if share <= AVERAGE_SHARE:
            return None
        return f"the average error is {share:.0%} of the tolerance (limit: {AVERAGE_SHARE:.0%})"


def model_mismatch(
    result: Array, reference: Array, tolerance: float, outliers: float = 0
) -> str | None:
    """How a model's output is wrong, if it is. A few elements may miss the tolerance narrowly.
    `outliers` is the share that may miss it by far, though never by a NaN or an infinity."""
    if result.shape != reference.shape:
        return f"the shape is {result.shape}, not {reference.shape}"
    if not result.size:
        return None
    result, reference, dtype = result.ravel(), reference.ravel(), result.dtype.name
    expected = Expected(reference, tolerance, dtype)
    missed = wrong = expected.wrong_elements(result)
    excused = math.ceil(result.size * outliers) if result.size >= _AVERAGED_AT_LEAST else 0
    if 0 < missed.size <= excused:
        wrong = missed[~(np.isfinite(result[missed]) & np.isfinite(reference[missed]))]
    elif 0 < missed.size <= result.size * NEAR_MISS_SHARE:
        wrong = Expected(reference, NEAR_MISS_FACTOR * tolerance, dtype).wrong_elements(result)
    if wrong.size:
        return expected.describe(result, wrong)
    others = np.ones(result.size, bool)
    others[missed] = False
    return expected.drift(result, others)
