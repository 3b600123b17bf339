"""What the package exports to other programs: a client, and a throwaway cluster."""
