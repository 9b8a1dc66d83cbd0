"""The settings file: its schema, loading and validation, and the TLS contexts that it defines."""
