"""The queries and actions that operators use. The command line and the console both call them."""
