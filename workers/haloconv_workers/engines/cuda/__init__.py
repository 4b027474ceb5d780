"""Engines for CuPy arrays. Only `card` and `compiler` import CuPy: the rest is arithmetic."""
