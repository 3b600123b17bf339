"""Loops that the leader runs to bring the state to where it should be."""
