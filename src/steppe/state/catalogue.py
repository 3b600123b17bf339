"""Importing this module declares every table and index, as must happen before any row is stored or read."""

from steppe.state import services, tables, variables, volumes

__all__ = ["services", "tables", "variables", "volumes"]
