"""Argument parsing and output formatting for the commands."""
