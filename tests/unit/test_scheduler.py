"""The scheduler under clock steps, failing and blocked tasks, job replacement and shutdown."""

import logging
import os
import subprocess
import sys
import threading
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from tests.support.polling import wait_until
from toponode.service import scheduler as scheduler_module
from toponode.service.scheduler import Scheduler
from toponode.system.clock_monitor import ClockMonitor
from toponode.system.health_conditions import Condition

SHORT_INTERVAL_SECONDS = 0.01
LONG_INTERVAL_SECONDS = 3600
HOUR = timedelta(hours=1)
YEAR = timedelta(days=365)
CLOCK_STEPS = pytest.mark.parametrize("step", [-HOUR, YEAR], ids=["backward", "forward"])
PATIENT_NAME = "Secret^Name"

BLOCKED_TASK_PROGRAM = """
import threading
from toponode.service import scheduler as scheduler_module
from toponode.system.clock_monitor import ClockMonitor

scheduler_module._STOP_TIMEOUT_SECONDS = 0.1
has_started = threading.Event()

def block_forever():
    has_started.set()
    threading.Event().wait()

with ClockMonitor() as clock_monitor:
    scheduler = scheduler_module.Scheduler(clock_monitor)
    scheduler.start()
    scheduler.add_interval_job("blocked", block_forever, 0.01)
    has_started.wait()
    scheduler.close()
print("closed")
"""


class RecordingTask:
    """Counts its runs, blocks until `may_finish` is set, and then raises `error` if it has one."""

    def __init__(self, *, is_blocked=False, error=None):
        self.run_count = 0
        self.error = error
        self.may_finish = threading.Event()
        if not is_blocked:
            self.may_finish.set()

    def __call__(self):
        self.run_count += 1
        self.may_finish.wait()
        if self.error:
            raise self.error

    def wait_for_runs(self, additional_count):
        expected_count = self.run_count + additional_count
        wait_until(lambda: self.run_count >= expected_count)


@pytest.fixture
def wall_clock(monkeypatch):
    """Add `wall_clock.offset` to the time that APScheduler and the node's own modules read."""
    wall_clock = SimpleNamespace(offset=timedelta())

    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + wall_clock.offset

    for module_name in (
        "apscheduler.schedulers.base",
        "toponode.service.scheduler",
        "toponode.system.clock_monitor",
    ):
        monkeypatch.setattr(f"{module_name}.datetime", ShiftedDatetime)
    return wall_clock


@pytest.fixture
def unstarted_scheduler(monkeypatch, wall_clock, exit_stack):
    monkeypatch.setattr(scheduler_module, "_STOP_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(scheduler_module, "_MIN_RETRY_DELAY_SECONDS", SHORT_INTERVAL_SECONDS)
    scheduler = Scheduler(exit_stack.enter_context(ClockMonitor()))
    exit_stack.callback(scheduler.close)
    return scheduler


@pytest.fixture
def scheduler(unstarted_scheduler):
    unstarted_scheduler.start()
    return unstarted_scheduler


@pytest.fixture
def blocked_task():
    task = RecordingTask(is_blocked=True)
    yield task
    task.may_finish.set()


def wait_for_scheduler_cycles(scheduler, cycle_count=10):
    """Wait until a temporary job with the short interval has run `cycle_count` times."""
    task = RecordingTask()
    scheduler.add_interval_job("cycle counter", task, SHORT_INTERVAL_SECONDS)
    task.wait_for_runs(cycle_count)
    scheduler.remove_jobs(["cycle counter"])


def get_problems(scheduler):
    return list(scheduler.iter_problems())


def count_job_threads(job_id):
    return [thread.name for thread in threading.enumerate()].count(f"job {job_id}")


@CLOCK_STEPS
def test_scheduler_continues_after_clock_step(scheduler, wall_clock, step):
    task = RecordingTask()
    scheduler.add_interval_job("task", task, SHORT_INTERVAL_SECONDS)
    task.wait_for_runs(1)
    wall_clock.offset = step
    task.wait_for_runs(5)
    assert get_problems(scheduler) == []


@CLOCK_STEPS
def test_scheduler_handles_clock_step_before_start(unstarted_scheduler, wall_clock, step):
    task = RecordingTask()
    unstarted_scheduler.add_interval_job("task", task, SHORT_INTERVAL_SECONDS)
    wall_clock.offset = step
    unstarted_scheduler.start()
    task.wait_for_runs(5)
    assert get_problems(unstarted_scheduler) == []


@CLOCK_STEPS
def test_scheduler_handles_clock_step_during_run(scheduler, wall_clock, blocked_task, step):
    scheduler.add_interval_job("task", blocked_task, SHORT_INTERVAL_SECONDS)
    wait_until(lambda: blocked_task.run_count)
    wall_clock.offset = step
    wait_for_scheduler_cycles(scheduler)
    assert blocked_task.run_count == 1
    assert get_problems(scheduler) == []
    blocked_task.may_finish.set()
    blocked_task.wait_for_runs(5)


def test_scheduler_runs_job_once_after_forward_step(scheduler, wall_clock):
    task = RecordingTask()
    scheduler.add_interval_job("task", task, LONG_INTERVAL_SECONDS)
    wall_clock.offset = YEAR
    wait_for_scheduler_cycles(scheduler)
    wait_until(lambda: task.run_count)
    wait_for_scheduler_cycles(scheduler)
    assert task.run_count == 1


def test_scheduler_recovers_from_step_reverted_between_clock_polls(scheduler, wall_clock):
    task = RecordingTask()
    scheduler.add_interval_job("task", task, SHORT_INTERVAL_SECONDS)
    wall_clock.offset = YEAR
    task.wait_for_runs(2)
    wall_clock.offset = timedelta()
    task.wait_for_runs(5)
    assert get_problems(scheduler) == []


@pytest.mark.parametrize("error", [ValueError(), SystemExit()], ids=repr)
def test_scheduler_retries_failed_task_early(scheduler, error):
    task = RecordingTask(error=error)
    scheduler.add_interval_job(
        "task", task, LONG_INTERVAL_SECONDS, condition=Condition.POLLING, initial_delay_seconds=0
    )
    (problem,) = wait_until(lambda: get_problems(scheduler))
    assert problem.condition is Condition.POLLING
    assert type(error).__name__ in problem.text
    task.error = None
    wait_until(lambda: not get_problems(scheduler))


def test_scheduler_logs_repeated_failure_once_without_its_message(scheduler, caplog):
    caplog.set_level(logging.DEBUG)
    task = RecordingTask(error=ValueError(PATIENT_NAME))
    with capture_logs() as log_entries:
        scheduler.add_interval_job("task", task, SHORT_INTERVAL_SECONDS)
        task.wait_for_runs(3)
    assert [entry["event"] for entry in log_entries] == ["task failed"]
    assert PATIENT_NAME not in f"{log_entries} {get_problems(scheduler)}"
    assert caplog.records == []


def test_scheduler_reports_hung_task_until_it_finishes(scheduler, blocked_task):
    scheduler.add_interval_job("task", blocked_task, SHORT_INTERVAL_SECONDS, timeout_seconds=0.05)
    (problem,) = wait_until(lambda: get_problems(scheduler))
    assert problem.condition is Condition.HOUSEKEEPING
    assert "more than 0.05 s" in problem.text
    blocked_task.may_finish.set()
    wait_until(lambda: not get_problems(scheduler))


def test_scheduler_runs_other_tasks_while_many_hang(scheduler, exit_stack):
    hung_tasks = [RecordingTask(is_blocked=True) for _ in range(30)]
    for index, task in enumerate(hung_tasks):
        exit_stack.callback(task.may_finish.set)
        scheduler.add_interval_job(f"hung {index}", task, SHORT_INTERVAL_SECONDS)
    wait_until(lambda: all(task.run_count for task in hung_tasks))
    wait_for_scheduler_cycles(scheduler)
    assert {task.run_count for task in hung_tasks} == {1}


def test_add_interval_job_rejects_duplicate_id(scheduler):
    scheduler.add_interval_job("task", RecordingTask(), LONG_INTERVAL_SECONDS)
    with pytest.raises(ValueError, match="'task'"):
        scheduler.add_interval_job("task", RecordingTask(), LONG_INTERVAL_SECONDS)


def test_replacement_job_waits_for_blocked_predecessor(scheduler, blocked_task):
    scheduler.add_interval_job("replaced", blocked_task, SHORT_INTERVAL_SECONDS)
    wait_until(lambda: blocked_task.run_count)
    replacement = RecordingTask()
    for _ in range(2):
        scheduler.remove_jobs(["replaced"])
        scheduler.add_interval_job(
            "replaced", replacement, LONG_INTERVAL_SECONDS, initial_delay_seconds=0
        )
    wait_for_scheduler_cycles(scheduler)
    assert replacement.run_count == 0
    assert count_job_threads("replaced") == 1

    blocked_task.may_finish.set()
    wait_until(lambda: replacement.run_count)
    assert blocked_task.run_count == 1


def test_removed_job_is_reported_as_hung_until_its_run_ends(scheduler, blocked_task):
    scheduler.add_interval_job("removed", blocked_task, SHORT_INTERVAL_SECONDS, timeout_seconds=0)
    wait_until(lambda: blocked_task.run_count)
    scheduler.remove_jobs(["removed"])
    assert len(get_problems(scheduler)) == 1

    blocked_task.may_finish.set()
    wait_until(lambda: count_job_threads("removed") == 0)
    assert get_problems(scheduler) == []


def test_remove_jobs_clears_failure(scheduler):
    scheduler.add_interval_job("task", RecordingTask(error=ValueError()), SHORT_INTERVAL_SECONDS)
    wait_until(lambda: get_problems(scheduler))
    scheduler.remove_jobs(["task"])
    assert get_problems(scheduler) == []


@pytest.mark.parametrize("time_zone", ["CET-1CEST,M3.5.0,M10.5.0/3", "No/Such_Zone"])
def test_process_exits_with_blocked_task_in_any_time_zone(time_zone):
    process = subprocess.run(
        [sys.executable, "-c", BLOCKED_TASK_PROGRAM],
        env=os.environ | {"TZ": time_zone},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert process.stderr == ""
    assert process.stdout == "closed\n"
    assert process.returncode == 0
