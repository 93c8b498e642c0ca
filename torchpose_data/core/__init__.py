"""Errors, limits, matrices, random numbers, kernel compilation and settings."""
