"""Downloads into the folder of a task."""
