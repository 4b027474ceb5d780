"""A whole job, as a file or a dict gives it."""
