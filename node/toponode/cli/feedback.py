"""The `feedback` commands, which record and evaluate the findings of the full examinations."""

from typing import Annotated, Literal

from typer import Argument, Typer

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonFlag, OutputFileOption
from toponode.cli.output import print_json, write_chunks

app = Typer(
    help="Record the findings of full examinations, and measure the model's accuracy at this site.",
    no_args_is_help=True,
)


@app.command("add")
def add_feedback(
    job_id: Annotated[int, Argument(metavar="JOB_ID", help="Any job of the study.")],
    label: Annotated[
        Literal["none", "small", "large", "polyp", "remove"],
        Argument(
            metavar="LABEL",
            help="polyp means a polyp of unknown size. remove deletes the study's feedback.",
        ),
    ],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Record the largest polyp that a study's full examination showed."""
    from toponode_db import feedback

    with open_context(config_path) as context:
        feedback.record_feedback(
            context.database, context.actor, job_id, None if label == "remove" else label
        )
    if label == "remove":
        print(f"Removed the feedback on the study of job {job_id}.")
    else:
        print(f"Recorded the label {label} for the study of job {job_id}.")


@app.command("show")
def show_site_accuracy(
    *, config_path: ConfigOption = DEFAULT_CONFIG_PATH, as_json: JsonFlag = False
) -> None:
    """Show the active bundle's sensitivity and specificity on the studies with feedback."""
    from toponode.admin.accuracy import EXCLUDED_GROUPS, compute_site_accuracy
    from toponode.admin.serializers import serialize_site_accuracy
    from toponode_model.confidence_intervals import format_proportion

    with open_context(config_path) as context:
        accuracy = compute_site_accuracy(context.database)
    if as_json:
        print_json(serialize_site_accuracy(accuracy))
        return
    print(
        f"Sensitivity {format_proportion(accuracy.sensitivity)}. "
        f"Studies with polyps: {accuracy.with_polyps.total}."
    )
    print(
        f"Specificity {format_proportion(accuracy.specificity)}. "
        f"Studies without polyps: {accuracy.without_polyps.total}."
    )
    for group_key, study_count in accuracy.excluded_counts.items():
        print(f"Excluded studies: {study_count} {EXCLUDED_GROUPS[group_key]}.")


@app.command("export")
def export_feedback(
    output_path: OutputFileOption = None, config_path: ConfigOption = DEFAULT_CONFIG_PATH
) -> None:
    """Export the feedback as a CSV label table, which `dataset import` can read."""
    from toponode.admin.exports import iter_feedback_csv

    with open_context(config_path) as context:
        write_chunks(iter_feedback_csv(context.queries.load_feedback()), output_path)
