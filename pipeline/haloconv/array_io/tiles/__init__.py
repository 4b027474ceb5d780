"""Arrays whose objects hold the encoded tiles of a file, so that finishing the file only puts bytes together."""
