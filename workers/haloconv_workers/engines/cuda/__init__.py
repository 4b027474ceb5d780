"""Engines for CuPy arrays. They are plain arithmetic, and import no CuPy."""
