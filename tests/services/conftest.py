from tests.client.conftest import bare, rig

__all__ = ["bare", "rig"]
