"""A snapshot in, a plan out. No I/O and no clock."""
