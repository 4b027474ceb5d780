"""Axes, units, URLs and limits: what every other layer may use."""
