"""The array API: filters on arrays in memory, and lazily on Dask arrays."""
