"""Services and their checks, in the built-in catalogue or in Consul."""
