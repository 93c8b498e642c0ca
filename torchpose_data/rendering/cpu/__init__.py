"""The CPU renderer: numba kernels that write directly into the batch."""
