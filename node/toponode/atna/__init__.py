"""Forwards the audit trail to the hospital's audit record repository, as IHE ATNA specifies."""
