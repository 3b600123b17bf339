"""Volumes on the servers: their records, claims, and the controller of their life cycle."""
