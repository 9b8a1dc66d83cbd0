"""A DICOM node that classifies CT colonography topograms and reports back to the PACS."""

__version__ = "0.3.0"

IMPLEMENTATION_UID = "2.25.168440593163904716522937281954372018473"
IMPLEMENTATION_NAME = f"TOPONODE_{__version__}"[:16]
