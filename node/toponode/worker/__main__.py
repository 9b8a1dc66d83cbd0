"""The entry point of the worker process."""

import sys

from toponode.system.memory_tuning import optimize_imports, trim_heap

with optimize_imports():
    from toponode.settings.schema import Settings
    from toponode.system.supervision.child_main import AwaitNode, run_child
    from toponode.worker.loop import WorkerLoop


def _create_worker_loop(settings: Settings, await_node: AwaitNode) -> WorkerLoop:
    def trim_heap_and_await_node() -> str:
        trim_heap()  # The model is loaded at this point.
        return await_node()

    return WorkerLoop(settings, trim_heap_and_await_node)


sys.exit(run_child("worker", _create_worker_loop))
