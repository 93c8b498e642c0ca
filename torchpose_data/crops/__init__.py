"""Crops: what one sample is, its random parameters and its matrix."""
