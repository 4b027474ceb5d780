"""The rank filters on a GPU."""
