"""Routes reports to their destinations, and sends them with C-STORE or STOW-RS."""
