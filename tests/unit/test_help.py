"""The `--help` text of every command."""

import pytest
import typer
from typer.core import TyperGroup

from tests.support.subprocesses import invoke_cli
from toponode.cli import app


def iter_command_paths(group, prefix=()):
    yield prefix
    for name, subcommand in group.commands.items():
        if isinstance(subcommand, TyperGroup):
            yield from iter_command_paths(subcommand, (*prefix, name))
        else:
            yield (*prefix, name)


@pytest.mark.parametrize(
    "command_path", list(iter_command_paths(typer.main.get_command(app))), ids=" ".join
)
def test_help_shows_no_value_type_for_flags(command_path):
    help_text = invoke_cli(*command_path, "-h").stdout

    assert "--help" in help_text
    assert "<bool>" not in help_text
