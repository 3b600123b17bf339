"""Access control: policies, roles and tokens, and what a secret gives access to."""
