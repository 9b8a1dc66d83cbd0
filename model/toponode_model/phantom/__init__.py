"""Synthetic patients and their DICOM images, for testing the pipeline without real data."""
