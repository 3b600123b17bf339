"""Nomad's JSON for the records."""
