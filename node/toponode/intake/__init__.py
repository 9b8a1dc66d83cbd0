"""Receives DICOM instances, stores the topograms as jobs, and counts and discards the others."""
