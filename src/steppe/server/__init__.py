"""The broker, workers, plan applier and controllers. Speaks no HTTP."""
