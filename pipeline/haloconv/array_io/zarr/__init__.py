"""Reads and writes Zarr arrays."""
