"""Network namespaces of allocations."""
