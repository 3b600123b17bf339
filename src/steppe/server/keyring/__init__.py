"""The keys that encrypt secrets at rest and sign workload identities."""
