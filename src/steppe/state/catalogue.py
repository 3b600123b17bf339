"""Importing this module declares every table and index, as must happen before any row is stored or read."""

from steppe.state import tables, volumes

__all__ = ["tables", "volumes"]
