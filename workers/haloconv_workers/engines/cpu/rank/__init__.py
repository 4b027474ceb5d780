"""Rank filters on the CPU. `schemes.py` lists the methods."""
