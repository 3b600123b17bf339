"""The built-in hooks that prepare allocations and tasks."""
