"""The database backends, which contain everything that differs between SQLite and PostgreSQL."""
