"""Backups of the whole state."""
