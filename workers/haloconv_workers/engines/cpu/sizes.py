"""Sizes that the compiled loops and their callers share. Planning needs them without numba, which is slow to load."""

LINE_BYTES = 64
"""A line of a CPU's cache."""
STRIP_BYTES = 256
"""Outputs held in registers at once: eight AVX2 vectors, enough to hide the latency of a multiply-add."""
