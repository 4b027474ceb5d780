"""One module for each output format. `table` lists them."""
