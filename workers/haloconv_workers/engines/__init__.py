"""Correlation on one device, by one method."""
