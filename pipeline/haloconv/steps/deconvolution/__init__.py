"""What `deconvolve` derives from a PSF, and its float64 reference."""
