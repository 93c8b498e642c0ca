"""Codecs: which tensors a sample has, and how they are encoded, decoded and shown."""
