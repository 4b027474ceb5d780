"""Finds or starts Dask workers, and says what they have."""
