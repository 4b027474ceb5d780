"""Arrays whose values workers write straight into an uncompressed file, which is given its header at the end."""
