"""Frozen records, one module per noun. No I/O and no clock."""
