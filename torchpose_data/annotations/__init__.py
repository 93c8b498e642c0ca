"""Labels of every format, loaded into one model."""
