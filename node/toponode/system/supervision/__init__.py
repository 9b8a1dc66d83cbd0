"""Runs the worker and the console as child processes, and restarts them when they fail."""
