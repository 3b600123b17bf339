"""Wires a server, a client and the HTTP API into one process."""
