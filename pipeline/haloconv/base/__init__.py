"""URLs, limits, byte counts, text and small helpers, which every other layer may use."""
