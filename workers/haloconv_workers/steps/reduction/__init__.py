"""The step that takes a statistic along whole axes, and the stages that it is made of."""
