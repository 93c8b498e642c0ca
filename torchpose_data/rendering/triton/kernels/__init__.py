"""The Triton kernels. Block sizes are arguments, because the interpreter needs large ones."""
