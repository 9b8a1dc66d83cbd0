"""Data sets of labeled topograms: their format on disk and their sources."""
