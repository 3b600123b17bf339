"""The DNS listener."""
