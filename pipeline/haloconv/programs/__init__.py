"""Fits steps to a volume: names become positions, sizes pixels, and settings stencils."""
