"""One module for each kind of step: its keys, its builder and its float64 reference. `steps.table` lists them."""
