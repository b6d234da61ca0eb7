"""Benchmarks. Each runs us and a peer in turn in one process, and reports ratios of medians."""

import launch  # noqa: F401  (before torch, as in a job)
