"""Builds the DICOM objects that the node sends: SR, Secondary Capture and rejection note."""
