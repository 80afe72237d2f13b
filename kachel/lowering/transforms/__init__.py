"""Passes that any target can list."""
