"""A positive control: inserts synthetic soft-tissue polyps into polyp-free topograms."""
