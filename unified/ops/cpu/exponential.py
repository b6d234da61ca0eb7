"""The exponential function, for the softmax and for ELU."""

import numpy as np

from partition.caching import compiled


@compiled(internal=True, fastmath={"contract"})
def exp32(x: np.float32) -> np.float32:
    """Computes exp(x) for x up to 0, within 2e-7 of the result, in steps that vectorise. NaN passes through."""
    f = np.float32
    whole = np.rint((x if x > f(-88) else f(-88)) * f(1.442695041))
    r = (f(-88) if x < f(-88) else x) - whole * f(0.693359375) + whole * f(2.12194440e-4)
    series = f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040)))
    series = f(1) + r * (f(1) + r * (f(0.5) + r * (f(1 / 6) + r * series)))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
