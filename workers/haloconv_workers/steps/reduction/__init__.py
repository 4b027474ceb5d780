"""The step that takes a statistic along whole axes, and the phases that it is made of."""
