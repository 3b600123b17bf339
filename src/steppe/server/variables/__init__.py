"""Variables: encrypted items under a path, and their locks."""
