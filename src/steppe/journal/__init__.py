"""Durability and leadership. Knows nothing of what the rows mean."""
