"""The `queue` commands that change jobs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonFlag, YesFlag
from toponode.cli.output import escape_control_characters, print_json_array, require_confirmation
from toponode.cli.queue_output import print_withdrawn_reports
from toponode.errors import NodeError
from toponode_db.reasons import ReasonCode

if TYPE_CHECKING:
    from toponode.admin.action_results import ActionResult
    from toponode.admin.job_actions import JobActions
    from toponode.admin.preconditions import Action

app = Typer()

_JOB_IDS_HELP = "The IDs that `queue list` shows."
_JobIdsArgument = Annotated[list[int], Argument(metavar="JOB_ID", help=_JOB_IDS_HELP)]


@app.command("retry")
def retry_jobs(
    given_job_ids: list[int] | None = Argument(None, metavar="JOB_ID", help=_JOB_IDS_HELP),
    *,
    failed: bool = Option(False, "--failed", help="Retry every failed job and failed delivery."),
    withheld: bool = Option(False, "--withheld", help="Retry every withheld report."),
    reason_code: ReasonCode | None = Option(
        None, "--reason", metavar="CODE", help="Limit --withheld to this `reason_code`."
    ),
    stranded: bool = Option(
        False,
        "--stranded",
        help="Retry every delivery whose destination is no longer in the settings.",
    ),
    reclassify: bool = Option(
        False, "--reclassify", help="Classify again, even if the bundle has not changed."
    ),
    deliver: bool = Option(
        False, "--deliver", help="Also approve and send reports that are withheld for approval."
    ),
    assume_yes: YesFlag = False,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Queue failed or skipped jobs again, and send failed or withheld reports again.

    A study that is waiting for its second patient position is reported on immediately. If the
    bundle has changed, the study of a done job is classified again. The new reports replace the
    old ones, and are sent only with --deliver.
    """
    from toponode.admin import bulk_retry

    if not any((given_job_ids, failed, withheld, stranded)):
        raise NodeError("No jobs are selected. Give job IDs, --failed, --withheld or --stranded.")
    if reason_code and not withheld:
        raise NodeError(f"--reason {reason_code} filters withheld reports. Add --withheld.")
    with open_context(config_path) as context:
        job_ids = list(given_job_ids or ())
        if failed:
            job_ids += bulk_retry.find_failed_job_ids(context.database)
        if withheld:
            job_ids += bulk_retry.find_withheld_job_ids(context.database, reason_code)
        if stranded:
            job_ids += bulk_retry.find_stranded_job_ids(context.database, context.settings)
        if not job_ids:
            print("There are no such jobs.")
            return
        action: Action = "reclassify" if reclassify else "retry"
        actions = _confirm_sending(context.actions, action, job_ids, assume_yes=assume_yes)
        _print_results(actions.run_bulk_action(action, job_ids, deliver=deliver))


@app.command("release")
def release_jobs(job_ids: _JobIdsArgument, config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Queue the held jobs of a study. For a disputed job, this confirms the job's patient."""
    with open_context(config_path) as context:
        _print_results(context.actions.run_bulk_action("release", job_ids))


@app.command("resend")
def resend_reports(
    job_ids: _JobIdsArgument,
    *,
    assume_yes: YesFlag = False,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Send a study's reports again even if they were delivered, for a PACS that has lost them."""
    with open_context(config_path) as context:
        actions = _confirm_sending(context.actions, "resend", job_ids, assume_yes=assume_yes)
        _print_results(actions.run_bulk_action("resend", job_ids))


@app.command("merge")
def merge_patients(
    job_id: Annotated[int, Argument(metavar="JOB_ID", help="A job of either patient.")],
    kept_patient: Annotated[
        str,
        Option(
            "--patient", metavar="ID", help="The Patient ID that the PACS kept, or ID^^^ISSUER."
        ),
    ],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Resolve a dispute between two Patient IDs of the same person. No report is withdrawn."""
    with open_context(config_path) as context:
        _print_results(context.actions.run_bulk_action("merge", [job_id], patient=kept_patient))


@app.command("retract")
def retract_jobs(
    job_ids: _JobIdsArgument,
    *,
    give_up: bool = Option(
        False,
        "--give-up",
        help="Abandon a rejection note or withdrawal notice that cannot be delivered.",
    ),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """Close jobs permanently, withdraw their reports with a rejection note, and print the UIDs.

    For a disputed job, this retracts the job's whole party, and the other party is processed
    normally. The rest of a study is reported on again. A destination that gets no new result gets
    a "Result withdrawn" notice instead.
    """
    from toponode.admin.serializers import serialize_offered_report

    with open_context(config_path) as context:
        actions = context.actions
        results = list(actions.run_bulk_action("give_up" if give_up else "retract", job_ids))
        jobs = [result.job for result in results if result.job]
        withdrawn_reports = list(
            dict.fromkeys(report for job in jobs for report in actions.load_withdrawn_reports(job))
        )
    if as_json:
        print_json_array(map(serialize_offered_report, withdrawn_reports))
    else:
        for result in results:
            _print_message(result)
        if jobs:
            print_withdrawn_reports(jobs, withdrawn_reports)
    _raise_problems([problem for result in results for problem in result.problems])


def _confirm_sending(
    actions: JobActions, action: Action, job_ids: Sequence[int], *, assume_yes: bool
) -> JobActions:
    """Prompt the user if `action` needs confirmation, and return the `JobActions` to use."""
    prompt = actions.get_confirmation_prompt(action, job_ids)
    if not prompt:
        return actions
    print(escape_control_characters(prompt))
    require_confirmation("Send them?", assume_yes=assume_yes)
    return replace(actions, is_confirmed=True)


def _print_results(results: Iterable[ActionResult]) -> None:
    """Print each result as it arrives, and then raise `NodeError` if any had a problem."""
    problems = []
    for result in results:
        _print_message(result)
        problems += result.problems
    _raise_problems(problems)


def _print_message(result: ActionResult) -> None:
    if result.message:
        print(escape_control_characters(result.message))


def _raise_problems(problems: Sequence[str]) -> None:
    if problems:
        raise NodeError("\n".join(problems))
