"""Training: splits a data set, fits and calibrates a network, and writes a bundle."""
