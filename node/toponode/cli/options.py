"""The options that several commands share."""

from datetime import date, datetime
from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_CONFIG_PATH = Path("toponode.toml")

_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d"]

ConfigOption = Annotated[Path, Option("--config", "-c", metavar="FILE", help="The settings file.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
YesFlag = Annotated[bool, Option("--yes", "-y", help="Answer yes to every confirmation prompt.")]
OutputFileOption = Annotated[
    Path | None,
    Option("--out", metavar="FILE", help="Write to this new file instead of standard output."),
]
SinceOption = Annotated[
    datetime | None,
    Option(
        "--since", formats=_DATE_FORMATS, metavar="YYYY-MM-DD", help="The first day to include."
    ),
]
UntilOption = Annotated[
    datetime | None,
    Option("--until", formats=_DATE_FORMATS, metavar="YYYY-MM-DD", help="The last day to include."),
]


def convert_to_date(option_value: datetime | None) -> date | None:
    """Return the date of `--since` or `--until`, which Typer can only parse as a datetime."""
    return option_value.date() if option_value else None
