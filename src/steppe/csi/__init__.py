"""The CSI protocol and the built-in plugin. Knows nothing of allocations."""
