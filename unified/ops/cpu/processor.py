"""What the processor that Numba compiles for can do.

Numba's cache is kept apart for each set of these features, so a kernel may be specialised by them.
"""

from numba import config
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

HAS_AVX512 = "+avx512f" in _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES and "+fma" in _FEATURES
HAS_NEON = "+neon" in _FEATURES
HAS_BFLOAT16 = not {"+avx512bf16", "+amx-bf16", "+bf16"}.isdisjoint(_FEATURES)
"""Whether it has instructions for products of bfloat16, which torch's libraries use."""

PANEL = 64 if HAS_AVX512 else 16
"""The columns of a matrix product's tile, which has six rows and stays in the vector registers.

It fills 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of NEON's 32.
"""
HOLDS_TILE = HAS_AVX2 or HAS_NEON
