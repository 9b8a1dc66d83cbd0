"""The `toponode` command.

Each subcommand imports its heavy dependencies when it runs, so that `--help` responds quickly.
"""

import io
import os
import sys

from typer import Exit, Option, Typer

from toponode.cli import (
    audit,
    backfill,
    classify,
    dataset,
    demo,
    erase,
    feedback,
    maintenance,
    node,
    queue,
    status,
    train,
    users,
)
from toponode.cli.root_group import RootGroup
from toponode.errors import USER_FACING_ERRORS

app = Typer(
    cls=RootGroup,
    help="A DICOM node that classifies CT colonography topograms and sends reports to the PACS. "
    "For research only. To try it, run `toponode demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(demo.app)
app.add_typer(node.app)
app.add_typer(status.app)
app.add_typer(maintenance.app)
app.add_typer(classify.app)
app.add_typer(backfill.app)
app.add_typer(erase.app)
app.add_typer(train.app)
app.add_typer(queue.app, name="queue")
app.add_typer(audit.app, name="audit")
app.add_typer(users.app, name="users")
app.add_typer(feedback.app, name="feedback")
app.add_typer(dataset.app, name="dataset")


def _print_version(*, is_requested: bool) -> None:
    if is_requested:
        from toponode import __version__

        print(f"toponode {__version__}")
        raise Exit


@app.callback()
def _prepare_command(
    *,
    show_version: bool = Option(
        False, "--version", callback=_print_version, help="Show the version and exit."
    ),
) -> None:
    from toponode.system.redaction import silence_libraries

    silence_libraries()


def main() -> None:
    """Run the command line, and report an error as one message without a traceback.

    The message of an unexpected exception is omitted, because it can contain patient data.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except USER_FACING_ERRORS as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename or 'A system call failed'}: {error.strerror or error}.")
    except Exception as error:
        if os.environ.get("TOPONODE_DEBUG"):
            raise
        from toponode.system.redaction import describe_error

        sys.exit(
            f"Error: unexpected {describe_error(error)}. Set TOPONODE_DEBUG=1 to see the traceback."
        )
