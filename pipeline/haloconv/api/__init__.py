"""The public functions: filters on arrays, and planning, previewing and running jobs."""
