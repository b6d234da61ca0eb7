"""What the processor that Numba compiles for can do.

Numba's cache is kept apart for each set of these features, so a kernel may be specialised by them.
"""

from numba import config
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

HAS_AVX512 = "+avx512f" in _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES and "+fma" in _FEATURES
