"""Several servers on one journal: one leads, and the others follow."""
