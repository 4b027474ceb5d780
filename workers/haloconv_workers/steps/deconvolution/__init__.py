"""The arithmetic of `deconvolve`."""
