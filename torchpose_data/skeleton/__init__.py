"""Skeletons: the model, presets, symmetry and the file format."""
