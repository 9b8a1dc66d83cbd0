"""The entry point of the console process, which the node's supervisor starts."""

import os
import sys

from toponode.system.memory_tuning import optimize_imports

with optimize_imports():
    from toponode.console.server import ConsoleServer
    from toponode.system.supervision.child_main import run_child

# A lower CPU priority keeps a large export from delaying the classification of topograms.
os.nice(5)
sys.exit(run_child("console", ConsoleServer))
