"""Weights from wherever a step names them."""
