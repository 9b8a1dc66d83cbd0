"""Operating system concerns: logging, signals, clocks, memory, disk and child processes."""
