"""General-purpose utilities that are independent of topograms. The node uses them too."""
