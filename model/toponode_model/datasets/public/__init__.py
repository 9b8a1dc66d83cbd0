"""Downloads the public collections, by their label sheets and the Imaging Data Commons index."""
