"""Bounds on what a job may ask for, set well above real use. docs/jobs.md lists them."""

JOB_FILE_BYTES = 1_000_000
JOB_NESTING = 32
JOB_VALUES = 250_000
"""Values in a job file once its aliases are expanded."""
STEPS = 256
WEIGHTS = 1 << 26
"""Values in dense weights: a cube of 406."""
WEIGHTS_LENGTH = 1 << 20
"""Weights along one axis."""
WEIGHTS_TEXT_BYTES = 16_000_000
ITERATIONS = 100_000
FILTERED_AXES = 3
DERIVATIVE_ORDER = 16
