"""What a task proves itself with: identities, its Vault token, and the task API."""
