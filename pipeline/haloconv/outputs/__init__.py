"""What an output looks like: its arrays, their layout and its metadata, in each format."""
