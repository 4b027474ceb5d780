"""The CPU's runtime."""
