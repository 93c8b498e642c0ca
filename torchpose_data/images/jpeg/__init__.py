"""JPEG files: checking them, and decoding only the blocks that a crop shows."""
