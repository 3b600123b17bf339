"""Looking inside allocations and the node, for operators."""
