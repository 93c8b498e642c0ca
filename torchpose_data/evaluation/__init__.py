"""Scoring results against a dataset's labels."""
