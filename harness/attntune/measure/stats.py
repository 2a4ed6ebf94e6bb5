"""From samples to a time and its noise. Medians, since single samples can be far off."""

import math
import statistics
from collections.abc import Sequence

from attntune.store.records import Timing

_SIGMA_PER_MAD = 1.4826  # for normal noise
_MEDIAN_INEFFICIENCY = math.sqrt(math.pi / 2)


def summarize(samples_us: Sequence[float]) -> Timing:
    median = statistics.median(samples_us)
    sigma = _SIGMA_PER_MAD * statistics.median(abs(sample - median) for sample in samples_us)
    standard_error = _MEDIAN_INEFFICIENCY * sigma / math.sqrt(len(samples_us))
    return Timing(
        time_us=round(median, 4),
        noise=round(standard_error / median, 6),
        samples_us=tuple(round(sample, 4) for sample in samples_us),
    )
