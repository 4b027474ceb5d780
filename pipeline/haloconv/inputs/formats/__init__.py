"""One module for each input format. `table` lists them."""
