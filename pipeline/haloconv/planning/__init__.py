"""Fits a design to workers: its blocks, its codec routes and its memory. No module here touches the output."""
