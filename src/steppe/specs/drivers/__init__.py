"""The `config` block of each task driver."""
