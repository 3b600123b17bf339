"""Messages and transport between agents."""
