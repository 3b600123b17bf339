"""HCL syntax and evaluation, with positions. Knows nothing of jobs."""
