"""Selects part of an image, and keeps its description true on the new grid."""
