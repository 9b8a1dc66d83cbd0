"""The PostgreSQL backend, which lets nodes on several machines share one queue."""
