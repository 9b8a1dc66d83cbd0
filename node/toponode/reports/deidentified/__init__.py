"""Topograms and their reports under pseudonyms, by the Basic Profile of PS3.15 Annex E."""
