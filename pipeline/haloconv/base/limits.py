"""Bounds on what a job may ask for, set well above real use. docs/jobs.md lists them."""

JOB_FILE_BYTES = 1_000_000
JOB_NESTING = 32
JOB_VALUES = 250_000
"""Values in a job file once its aliases are expanded."""
STEPS = 256
SIGMAS = 32
"""Scales of one `frangi` step."""
WEIGHTS = 1 << 26
"""Values in dense weights: a cube of 406."""
JOB_WEIGHTS = 3 << 25
"""Values in all the weights of a job. Separable weights count as their factors."""
WEIGHTS_LENGTH = 1 << 20
"""Weights along one axis."""
WEIGHTS_TEXT_BYTES = 16_000_000
SETS = 1024
"""Of weights that vary with position."""
ITERATIONS = 100_000
DECONVOLVE_ITERATIONS = 2000
FILTERED_AXES = 3
DERIVATIVE_ORDER = 16
AXES = 32
AXIS_LENGTH = 1 << 40
VOXELS = 1 << 60
CHANNELS = 1 << 20
"""It is also the most indices that a list or a step may select along one axis."""
COORDINATES = 1 << 26
"""Values in a coordinate that is copied, or selected by."""
OME_CHANNELS = 1 << 16
"""Channels that an OME-Zarr output describes."""
OBJECTS = 1 << 33
"""Chunks, or shards, that a job reads or writes. A run keeps one bit for each."""
EXTRA_INPUTS = 32
PLANES = 1_000_000
"""TIFF files that are stacked into one volume."""
OME_PLANES = 10_000_000
"""Planes that the OME-XML of a TIFF file describes."""
SENT_BYTES = 256 << 20
"""What an array from Python holds in memory. Each worker gets a copy."""
DASK_TASKS = 1_000_000
"""In the graph of an array from Python. Each worker gets a copy."""
IMAGES = 100_000
"""Files that a pattern may match, where each is an image of its own."""
EXPRESSION_LENGTH = 4000
"""Characters."""
EXPRESSION_PARTS = 256
"""Names, numbers and operations."""
EXPRESSION_DEPTH = 64
EXPRESSION_OPERANDS = 24
"""Different arrays in one expression."""
NODES = 4096
"""Filters and formulas that all the steps of a job come to."""
HEADER_BYTES = 32_000_000
"""All the headers of a FITS file together, a NIfTI header with its extensions, or a netCDF-3 header."""
DOCUMENT_BYTES = 256 << 20
"""One JSON document: a store's metadata, or part of a ledger."""
DOCUMENT_VALUES = 10_000_000
METADATA_NESTING = 64
"""Levels in a JSON document, and among the groups of an HDF5 file."""
REPEATED_FOLDERS = 50_000
"""How often links may lead `**` to folders that it has searched already."""
