"""Moves chunks between a store and the GPU."""
