"""Reads arrays that a job is given from Python."""
