"""Templates: files that are rendered from live data, and kept up to date."""
