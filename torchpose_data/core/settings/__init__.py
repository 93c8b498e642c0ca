"""Declaration, validation and documentation of settings."""
