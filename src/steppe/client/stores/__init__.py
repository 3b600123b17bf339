"""The places that tasks read data from: variables, Consul and Vault."""
