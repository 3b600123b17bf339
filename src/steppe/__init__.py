"""Steppe, a workload orchestrator. What this module exports is stable, and its submodules are internal."""

__all__ = ["Allocation", "Client", "Node", "SteppeError", "local_cluster"]

TYPE_CHECKING = False  # Type checkers take this as true, and `typing` is slow to import.

if TYPE_CHECKING:
    from steppe.errors import SteppeError
    from steppe.sdk.client import Allocation, Client, Node
    from steppe.sdk.cluster import local_cluster
else:
    _HOMES = {"SteppeError": "errors", "local_cluster": "sdk.cluster"} | dict.fromkeys(
        ("Allocation", "Client", "Node"), "sdk.client"
    )

    def __getattr__(name: str) -> object:
        """Imports on first use, since every command and supervisor loads this module."""
        import importlib

        if name not in _HOMES:
            raise AttributeError(f"module 'steppe' has no attribute {name!r}")
        return getattr(importlib.import_module(f"steppe.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
