"""Caches of pixels and seek indexes: in memory for one run, and on disk for later runs."""
