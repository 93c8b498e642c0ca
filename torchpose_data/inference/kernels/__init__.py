"""Compiled decoding kernels."""
