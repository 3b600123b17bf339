"""Volumes on a node: host volumes, CSI plugins, and the mounts of allocations."""
