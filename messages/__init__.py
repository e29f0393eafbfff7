"""Data only: actor messages, wire formats and the configuration."""
