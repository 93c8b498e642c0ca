"""Text, JSON, YAML and lines of numbers, read within the limits."""
