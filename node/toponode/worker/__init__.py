"""Classifies queued jobs, and builds the reports of each study whose result has changed."""
