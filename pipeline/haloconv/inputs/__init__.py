"""What an input path holds: images, their axes, and the part that a job selects."""
