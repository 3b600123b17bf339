"""Steppe, a workload orchestrator. Its submodules are internal."""
