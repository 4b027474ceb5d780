"""Bounds on what a job may ask for, set well above real use. docs/jobs.md lists them."""

JOB_FILE_BYTES = 1_000_000
JOB_NESTING = 32
JOB_VALUES = 250_000
"""The most values in a job file, once its aliases are expanded."""
STEPS = 256
SIGMAS = 32
"""The most scales of one `frangi` step."""
WEIGHTS = 1 << 26
"""The most values in dense weights, which is a cube of 406."""
JOB_WEIGHTS = 3 << 25
"""The most values in all the weights of a job. Separable weights count as their factors."""
WEIGHTS_LENGTH = 1 << 20
"""The most weights along one axis."""
RANK_WINDOW = 1 << 18
"""The most voxels in the box around the window of a median or a percentile: a square of 512, or a cube of 64."""
WINDOW = 1 << 22
"""The most voxels in the box around the window of `std`, or of a minimum or maximum that is no box."""
BOX_SIDE = (1 << 16) - 1
"""The most voxels along one axis of the box of a minimum or a maximum."""
WEIGHTS_TEXT_BYTES = 16_000_000
SETS = 1024
"""The most sets of weights in a filter that varies with position."""
ITERATIONS = 100_000
DECONVOLVE_ITERATIONS = 2000
FILTERED_AXES = 3
DERIVATIVE_ORDER = 16
AXES = 32
AXIS_LENGTH = 1 << 40
VOXELS = 1 << 60
CHANNELS = 1 << 20
"""The most channels, and also the most indices that a list or a step may select along one axis."""
COORDINATES = 1 << 26
"""The most values in a coordinate that a job copies or selects by."""
OME_CHANNELS = 1 << 16
"""The most channels that an OME-Zarr output describes."""
OBJECTS = 1 << 33
"""The most chunks or shards that a job reads or writes. A run keeps one bit for each."""
EXTRA_INPUTS = 32
PLANES = 1_000_000
"""The most TIFF files that are stacked into one volume."""
OME_PLANES = 10_000_000
"""The most planes that the OME-XML of a TIFF file describes."""
SENT_BYTES = 256 << 20
"""The most bytes that an array from Python may hold in memory, since each worker gets a copy."""
DASK_TASKS = 1_000_000
"""The most tasks in the graph of an array from Python, since each worker gets a copy."""
IMAGES = 100_000
"""The most files that a pattern may match, where each is an image of its own, a tile or a part to join."""
EXPRESSION_LENGTH = 4000
"""The most characters in one expression."""
EXPRESSION_PARTS = 256
"""The most names, numbers and operations in one expression."""
EXPRESSION_DEPTH = 64
EXPRESSION_OPERANDS = 24
"""The most different arrays in one expression."""
NODES = 4096
"""The most filters and formulas in all the steps of a job together."""
HEADER_BYTES = 32_000_000
"""The most bytes in all the headers of a FITS file, in a NIfTI header with its extensions, or in a netCDF-3 header."""
VRT_BYTES = 64_000_000
DOCUMENT_BYTES = 256 << 20
"""The most bytes in one JSON document, such as a store's metadata or part of a ledger."""
DOCUMENT_VALUES = 10_000_000
METADATA_NESTING = 64
"""The most levels of nesting in a JSON document, and among the groups of an HDF5 file."""
REPEATED_FOLDERS = 50_000
"""The most times that links may lead `**` to folders that it has searched already."""
