"""Job, volume, pool, policy and agent files: decoding, defaults, validation and diff."""
