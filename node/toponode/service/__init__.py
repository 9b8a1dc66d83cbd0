"""Runs the node and the commands that operate on it as a whole: serve, doctor and demo."""
