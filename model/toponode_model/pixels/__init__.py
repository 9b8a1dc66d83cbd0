"""Converts stored DICOM pixel data to an upright array."""
