"""The functions that implement the commands."""
