"""Stores, and the Zarr arrays in them."""
