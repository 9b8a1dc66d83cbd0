"""Finds studies on a PACS (a *source*), and retrieves only their topograms."""

DEFAULT_STUDIES_PER_MINUTE = 20.0
