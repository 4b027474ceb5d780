"""The image model: an input array, with all that its file says of it."""
