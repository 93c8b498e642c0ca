"""Decoding, caching and warping images."""
