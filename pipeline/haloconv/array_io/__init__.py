"""Reads and writes arrays in stores and files, on the host."""
