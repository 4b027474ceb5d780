"""Makes one array of the files that a pattern matches, in the order of a coordinate."""
