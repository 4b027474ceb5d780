"""Reads arrays that lie in one file, or in a set of files that is not Zarr."""
