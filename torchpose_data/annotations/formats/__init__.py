"""One module for each format, with a `load_<format>` function that `detection` selects."""
