"""Reads job files, and the sections of a job that need no knowledge of steps."""
