"""The batch plan, and the renderers that turn it into tensors."""
