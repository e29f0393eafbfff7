"""Carries what the selector has learned over a restart, an upgrade or a crash."""
