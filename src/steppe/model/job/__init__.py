"""The canonical job: a jobspec with every default filled in."""
