"""The jobs: the command line, config, training and inference."""

import os

# After each of torch's operations, its idle OpenMP threads would spin for milliseconds, on the cores that our own
# kernels need next. OpenMP reads this when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
