"""Geometry, weights, and the interface of a device's runtime."""
