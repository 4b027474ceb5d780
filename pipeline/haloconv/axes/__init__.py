"""Axes and units: what each axis of an image is, how large its voxels are, and how settings refer to it."""
