"""The daemon around the actors."""
