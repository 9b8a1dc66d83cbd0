"""The `toponode dataset` commands, which create a data set for training or evaluation.

The data set modules are imported inside each command, because they load slowly, and some of them
need the `train` extra.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonFlag
from toponode.cli.output import escape_control_characters, print_json, show_progress
from toponode.errors import NodeError
from toponode_model.enums import Label
from toponode_model.errors import DatasetError
from toponode_model.phantom.labeling import Labeling
from toponode_model.utils.extras import require_extra
from toponode_model.utils.text import format_count

if TYPE_CHECKING:
    from toponode_model.datasets.public.plan import DownloadPlan
    from toponode_model.datasets.site.importer import Deidentifier
    from toponode_model.datasets.summary import DatasetSummary, Exclusion

app = Typer(help="Create a data set for training or evaluation.", no_args_is_help=True)

OutputDirectoryOption = Annotated[
    Path, Option("--out", metavar="DIR", help="The directory for the new data set.")
]

_MAX_PRINTED_ITEM_COUNT = 20  # In each list. --json prints every item.


@app.command("fetch")
def fetch_public_dataset(
    *,
    output_directory: OutputDirectoryOption = Path("ct-colonography"),
    sheets_directory: Annotated[
        Path | None,
        Option(
            "--labels",
            metavar="DIR",
            help="Read the three label sheets from this directory instead of downloading them.",
        ),
    ] = None,
    include_tcga_coad: Annotated[
        bool, Option("--tcga-coad", help="Include TCGA-COAD, whose patients are all positive.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be downloaded, and write nothing.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Download the labeled topograms of CT COLONOGRAPHY (about 1 GB). Repeat to resume."""
    with require_extra("train", "Fetching the public collection"):
        from toponode_model.datasets.public.fetch import fetch_dataset, plan_fetch

    if dry_run:
        plan = plan_fetch(output_directory, sheets_directory, include_tcga_coad=include_tcga_coad)
        if as_json:
            print_json(_serialize_plan(plan))
        else:
            _print_plan(plan)
        return
    with show_progress() as progress:
        summary = fetch_dataset(
            output_directory,
            sheets_directory,
            include_tcga_coad=include_tcga_coad,
            progress=progress,
        )
    _report_summary(summary, output_directory, as_json=as_json)


@app.command("import")
def import_site_dataset(
    source: Annotated[
        Path | None, Argument(help="A directory that contains DICOM files, at any depth.")
    ] = None,
    *,
    output_directory: OutputDirectoryOption,
    label_table_path: Annotated[
        Path | None,
        Option(
            "--labels",
            metavar="TABLE",
            help="A CSV, XLS or XLSX table of labels by Patient ID, accession number or study UID. "
            "Without a table, SOURCE must have one subdirectory for each class.",
        ),
    ] = None,
    from_feedback: Annotated[
        bool,
        Option("--feedback", help="Import the node's topograms that have feedback, not SOURCE."),
    ] = False,
    all_studies: Annotated[
        bool,
        Option("--all-studies", help="Include studies that are described as another examination."),
    ] = False,
    deidentify: Annotated[
        bool,
        Option(
            "--deidentify",
            help="De-identify the copies with the node's pseudonyms, to pool with other sites.",
        ),
    ] = False,
    config: ConfigOption = DEFAULT_CONFIG_PATH,
    as_json: JsonFlag = False,
) -> None:
    """Copy the labeled topograms of your own studies into a new data set."""
    from toponode_model.datasets.site.importer import import_site

    if from_feedback and (source or label_table_path):
        raise NodeError("--feedback cannot be combined with SOURCE or --labels. Pass it alone.")
    if not from_feedback and not source:
        raise NodeError("There is nothing to import. Pass a SOURCE directory, or --feedback.")
    deidentifier = _create_deidentifier(config) if deidentify else None
    with show_progress() as progress:
        if source:
            summary = import_site(
                source,
                output_directory,
                label_table_path,
                progress,
                all_studies=all_studies,
                deidentify=deidentifier,
            )
        else:
            from toponode.admin.feedback_dataset import import_feedback

            with open_context(config) as context:
                summary = import_feedback(context.queries, output_directory, progress, deidentifier)
    _report_summary(summary, output_directory, as_json=as_json)


@app.command("phantoms")
def write_phantom_dataset(
    *,
    output_directory: OutputDirectoryOption,
    patient_count: Annotated[
        int,
        Option(
            "--patients", min=1, max=100_000, help="Number of patients, with two topograms each."
        ),
    ] = 600,
    seed: Annotated[
        int, Option(min=0, help="Random seed. Each seed gives different patients.")
    ] = 0,
    labeling_mode: Annotated[
        Labeling,
        Option(
            "--labels", help="What determines the labels. Only anatomy gives bodies with polyps."
        ),
    ] = Labeling.ANATOMY,
) -> None:
    """Write synthetic topograms, either with polyps that are easy to learn or as a control."""
    from toponode_model.datasets.phantoms import write_phantoms

    with show_progress() as progress:
        examples = write_phantoms(output_directory, patient_count, seed, progress, labeling_mode)
    print(
        f"Wrote {len(examples)} synthetic topograms of {format_count(patient_count, 'patient')} "
        f"to {escape_control_characters(output_directory)}."
    )


@app.command("insert")
def write_insertion_dataset(
    dataset: Annotated[
        Path, Argument(help="The source data set. Only patients without polyps are used.")
    ],
    *,
    output_directory: OutputDirectoryOption,
    diameter_mm: Annotated[
        float, Option("--diameter", metavar="MM", help="Diameter of each polyp, from 3 to 40 mm.")
    ],
    seed: Annotated[
        int, Option(min=0, help="Random seed that selects the patients and the positions.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Insert soft-tissue polyps into half of the patients, to find the smallest detectable size."""
    with require_extra("train", "Inserting polyps"):
        from toponode_model.datasets.insertion.writer import insert_polyps

    with show_progress() as progress:
        summary = insert_polyps(dataset, output_directory, diameter_mm, seed, progress)
    _report_summary(summary, output_directory, as_json=as_json)
    if not as_json:
        print(
            f"Next, run: toponode train {escape_control_characters(output_directory)} "
            "--classes 2 --out BUNDLE"
        )


def _create_deidentifier(config_path: Path) -> Deidentifier:
    """Return a function that de-identifies a file with the node's pseudonym key."""
    from toponode.reports.deidentified.topogram import deidentify_file
    from toponode_db.site_key import get_or_create_site_key

    if not config_path.exists():
        raise NodeError(
            "--deidentify needs the pseudonym key in the node's database, but the settings file "
            f"{config_path} does not exist. Pass the file with --config, or run `toponode init`."
        )
    with open_context(config_path) as context:
        return partial(deidentify_file, key=get_or_create_site_key(context.database))


def _report_summary(summary: DatasetSummary, output_directory: Path, *, as_json: bool) -> None:
    """Print `summary`, and then raise DatasetError if no data set was written."""
    if as_json:
        print_json(_serialize_summary(summary))
    else:
        _print_summary(summary, output_directory)
    if not summary.examples:
        raise DatasetError(
            "No topogram has a usable label, so no data set was written. "
            "Correct the listed exclusions, and repeat the command."
        )


def _serialize_plan(plan: DownloadPlan) -> dict[str, object]:
    return {
        "patients": plan.patient_counts,
        "images": plan.image_count,
        "bytes": plan.size_bytes,
        "series": [
            {
                "collection": series.collection_id,
                "patient": series.patient_id,
                "uid": series.uid,
                "instances": series.instance_count,
                "bytes": series.size_bytes,
                "label": plan.labels[series.patient_id],
            }
            for series in plan.series
        ],
        "left_out": [_serialize_exclusion(exclusion) for exclusion in plan.exclusions],
    }


def _serialize_summary(summary: DatasetSummary) -> dict[str, object]:
    return {
        "patients": summary.patient_counts,
        "images": len(summary.examples),
        "views": _count_views(summary),
        "other_objects": summary.other_object_count,
        "left_out": [_serialize_exclusion(exclusion) for exclusion in summary.exclusions],
        "notes": summary.notes,
    }


def _serialize_exclusion(exclusion: Exclusion) -> dict[str, object]:
    return {
        exclusion.kind: exclusion.identifier,
        "reason": exclusion.reason,
        "sources": exclusion.sources,
    }


def _print_plan(plan: DownloadPlan) -> None:
    _print_exclusions(plan.exclusions)
    print(
        f"Would download {len(plan.series)} series ({format_count(plan.image_count, 'image')}, "
        f"{plan.size_bytes / 1e6:.0f} MB) of {_format_patient_counts(plan.patient_counts)}."
    )


def _print_summary(summary: DatasetSummary, output_directory: Path) -> None:
    _print_exclusions(summary.exclusions)
    _print_truncated_list("Notes:", summary.notes)
    if not summary.examples:
        return
    message = (
        f"Wrote {format_count(len(summary.examples), 'topogram')} "
        f"({_format_counts(_count_views(summary))}) of "
        f"{_format_patient_counts(summary.patient_counts)} to "
        f"{escape_control_characters(output_directory)}."
    )
    if summary.other_object_count:
        message += f" Skipped {format_count(summary.other_object_count, 'other DICOM object')}."
    print(message)


def _print_exclusions(exclusions: Sequence[Exclusion]) -> None:
    """Print one list for each reason."""
    items_by_reason = defaultdict(list)
    for exclusion in exclusions:
        item = f"{exclusion.kind} {exclusion.identifier}"
        if exclusion.sources:
            item += f" ({', '.join(exclusion.sources)})"
        items_by_reason[exclusion.reason].append(item)
    for reason, items in items_by_reason.items():
        _print_truncated_list(f"Excluded ({len(items)}): {reason}", items)


def _print_truncated_list(heading: str, items: Sequence[str]) -> None:
    if not items:
        return
    print(escape_control_characters(heading))
    for item in items[:_MAX_PRINTED_ITEM_COUNT]:
        print(f"  {escape_control_characters(item)}")
    if len(items) > _MAX_PRINTED_ITEM_COUNT:
        print(f"  and {len(items) - _MAX_PRINTED_ITEM_COUNT} more, which --json lists")


def _count_views(summary: DatasetSummary) -> Counter[str]:
    return Counter(example.view for example in summary.examples)


def _format_patient_counts(patient_counts: Mapping[Label, int]) -> str:
    total = format_count(sum(patient_counts.values()), "patient")
    return f"{total} ({_format_counts(patient_counts)})"


def _format_counts[Category: str](counts: Mapping[Category, int]) -> str:
    return ", ".join(f"{count} {category}" for category, count in counts.items() if count)
