"""What a job computes and stores, whatever runs it."""
