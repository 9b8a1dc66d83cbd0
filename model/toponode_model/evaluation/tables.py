"""Markdown tables of a network comparison, numbered like the paper's Tables 3 to 8."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from toponode_model.confidence_intervals import format_auc, format_proportion
from toponode_model.enums import LABELS_BY_CLASS_COUNT
from toponode_model.evaluation.compare import ComparisonEntry
from toponode_model.training.history import format_minutes_and_seconds

# The paper's table numbers, by class count and activation, and by class count.
_VALIDATION_TABLE_NUMBERS = {(2, "relu"): 3, (2, "swish"): 4, (3, "relu"): 5, (3, "swish"): 6}
_TEST_TABLE_NUMBERS = {2: 7, 3: 8}
_PROTOCOL_HEADINGS = {
    "patient": "## Split by patient",
    "paper": "## The paper's protocol\n\nThis split leaks data, so these metrics are inflated.",
}
_SUMMARY_COLUMNS = (
    "Protocol",
    "Classes",
    "Network",
    "Validation AUC",
    "Test image accuracy",
    "With a copy in training",
    "Test patient accuracy",
    "Test AUC",
)
_VALIDATION_COLUMNS = (
    "Network",
    "Accuracy",
    "Precision",
    "Recall",
    "F1",
    "Training time (min:sec)",
)
_TEST_COLUMNS = ("Network", "Class", "Images", "Correct", "Incorrect")

type _TableRow = Sequence[object]


def format_comparison_tables(entries: Sequence[ComparisonEntry]) -> str:
    """Return the text of `tables.md`. `entries` must be ranked, and keep their order."""
    blocks = [
        "# Comparison",
        "Networks are ranked by their AUC on validation patients. Select a network by that AUC, "
        "never by its test metrics.",
        _format_table(_SUMMARY_COLUMNS, map(_build_summary_row, entries)),
    ]
    for protocol, group in groupby(entries, lambda entry: entry.protocol):
        protocol_entries = list(group)
        blocks.append(_PROTOCOL_HEADINGS[protocol])
        blocks += _format_validation_tables(protocol_entries)
        blocks += _format_test_tables(protocol_entries)
    return "\n\n".join(blocks) + "\n"


def _build_summary_row(entry: ComparisonEntry) -> _TableRow:
    return (
        entry.protocol,
        entry.classes,
        entry.network.title,
        format_auc(entry.validation_patients.auc),
        f"{entry.test_images.accuracy:.0%}",
        f"{entry.test_images_with_siblings} of {entry.test_images.images}",
        format_proportion(entry.test_patients.accuracy),
        format_auc(entry.test_patients.auc),
    )


def _format_validation_tables(entries: Sequence[ComparisonEntry]) -> Iterator[str]:
    """Yield the heading and the body of each of Tables 3 to 6 that has an entry."""
    for (class_count, activation), table_number in _VALIDATION_TABLE_NUMBERS.items():
        rows = [
            _build_validation_row(entry)
            for entry in entries
            if entry.classes == class_count and entry.network.activation == activation
        ]
        if rows:
            variant = "with Swish" if activation == "swish" else "without Swish"
            yield f"### Table {table_number}. Validation images, {class_count} classes, {variant}"
            yield _format_table(_VALIDATION_COLUMNS, rows)


def _build_validation_row(entry: ComparisonEntry) -> _TableRow:
    metrics = entry.validation_images
    values = (metrics.accuracy, metrics.precision, metrics.recall, metrics.f1)
    percentages = [f"{value:.2%}" for value in values]
    return entry.network.title, *percentages, format_minutes_and_seconds(entry.training_seconds)


def _format_test_tables(entries: Sequence[ComparisonEntry]) -> Iterator[str]:
    """Yield the heading and the body of each of Tables 7 and 8 that has an entry."""
    for class_count, table_number in _TEST_TABLE_NUMBERS.items():
        rows = [
            row
            for entry in entries
            if entry.classes == class_count
            for row in _iter_test_rows(entry)
        ]
        if rows:
            yield f"### Table {table_number}. Test images, {class_count} classes"
            yield _format_table(_TEST_COLUMNS, rows)


def _iter_test_rows(entry: ComparisonEntry) -> Iterator[_TableRow]:
    """Yield one row for each class, and then a row of totals."""
    confusion = entry.test_images.confusion
    image_counts = [sum(row) for row in confusion]
    correct_counts = [row[index] for index, row in enumerate(confusion)]
    for class_name, image_count, correct_count in zip(
        [*LABELS_BY_CLASS_COUNT[entry.classes], "all"],
        [*image_counts, sum(image_counts)],
        [*correct_counts, sum(correct_counts)],
        strict=True,
    ):
        yield (
            entry.network.title,
            class_name,
            image_count,
            _format_count_with_percentage(correct_count, image_count),
            _format_count_with_percentage(image_count - correct_count, image_count),
        )


def _format_count_with_percentage(count: int, total_count: int) -> str:
    return f"{count} ({count / max(total_count, 1):.2%})"


def _format_table(columns: Sequence[str], rows: Iterable[_TableRow]) -> str:
    lines = (columns, ["---"] * len(columns), *rows)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
