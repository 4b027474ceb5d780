"""Fits a job's steps to a volume: names become positions, sizes pixels, and settings a program."""
