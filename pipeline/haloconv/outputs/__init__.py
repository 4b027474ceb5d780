"""The output: its layout and metadata, and the ledger that keeps it safe until it is complete."""
