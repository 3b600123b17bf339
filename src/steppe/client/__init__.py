"""Runs allocations on one node, and needs no server to keep them running."""
