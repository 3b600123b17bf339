"""Bringing the contents of a Nomad cluster over to Steppe."""
