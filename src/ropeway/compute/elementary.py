"""Elementary functions and sums that give the same bits on every machine.

The last bits of NumPy's and the C library's depend on their versions and on the processor. These
functions go through decimal arithmetic, which takes tens of microseconds for each distinct number.
"""

import decimal
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

_CONTEXT = decimal.Context(prec=19, rounding=decimal.ROUND_HALF_EVEN, Emax=999, Emin=-999, traps=[])


def _elementwise(
    function: Callable[[decimal.Decimal], decimal.Decimal],
) -> Callable[[ArrayLike], NDArray[np.float64]]:
    @functools.lru_cache(maxsize=4096)  # Layers ask for the same numbers.
    def of_one(number: float) -> float:
        return float(function(_CONTEXT.create_decimal_from_float(number)))

    def of_all(numbers: ArrayLike) -> NDArray[np.float64]:
        array = np.asarray(numbers, np.float64)
        return np.reshape([of_one(number) for number in array.ravel().tolist()], array.shape)

    return of_all


exp = _elementwise(_CONTEXT.exp)
log = _elementwise(_CONTEXT.ln)


def lengths(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """The Euclidean length of each row, as a column."""
    return np.sqrt(total(np.square(vectors), axis=1)).astype(np.float32)[:, None]


def power(base: ArrayLike, exponents: ArrayLike) -> NDArray[np.float64]:
    """A positive base to each exponent."""
    return exp(log(base) * np.asarray(exponents, np.float64))


def total(values: ArrayLike, axis: int = 0) -> NDArray[np.float64]:
    """The sum along an axis, taken in order."""
    return np.asarray(np.cumsum(values, axis, np.float64).take(-1, axis))
