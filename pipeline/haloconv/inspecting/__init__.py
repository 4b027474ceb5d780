"""Commands that look and change nothing: status, verify and info."""
