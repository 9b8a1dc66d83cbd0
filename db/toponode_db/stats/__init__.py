"""Status and statistics for health checks, plots and metrics, fast at any queue size."""
