"""DICOM networking on pynetdicom: a client and a server with size limits and timeouts."""
