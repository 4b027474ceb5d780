"""Loads weights from wherever a step names them, and treats them as it asks."""
