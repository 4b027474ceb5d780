"""URLs, limits, text and small helpers, which every other layer may use."""
