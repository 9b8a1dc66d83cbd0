"""The SQLite backend, which keeps the queue of one machine in one file."""
