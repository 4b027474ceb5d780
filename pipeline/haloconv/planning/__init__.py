"""Fits a design to workers: blocks, routes and memory. Nothing here touches the output."""
