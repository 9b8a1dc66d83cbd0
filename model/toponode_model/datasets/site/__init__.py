"""Imports a site's own studies and labels into a data set."""
