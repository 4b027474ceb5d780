"""What the user wants: job files, and the frozen models that they become."""
