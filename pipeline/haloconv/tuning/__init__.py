"""Chooses the count of a deconvolution with `iterations: auto`, from samples of what it reads."""
