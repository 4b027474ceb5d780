"""Engines for NumPy arrays, each on one core."""
