"""Engines for CuPy arrays. Only `card`, `compiler` and `cufft` import CuPy: the rest is arithmetic."""
