"""Computes any region of a result in this process, without workers or an output."""
