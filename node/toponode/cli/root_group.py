"""The root command group, which adjusts how Typer displays the help of every command."""

from typing import Any

from typer import Context
from typer.core import TyperCommand, TyperGroup, TyperOption


class RootGroup(TyperGroup):
    """A command group whose flags, and those of all its subcommands, show no value type."""

    def __init__(self, **group_arguments: Any) -> None:
        super().__init__(**group_arguments)
        _hide_flag_types(self, parent_context=None)


def _hide_flag_types(command: TyperCommand | TyperGroup, parent_context: Context | None) -> None:
    """Give every flag of `command` and its subcommands an empty metavar.

    Without a metavar, Typer prints `<bool>` after a flag, as if the flag took a value. The context
    is needed because Typer creates the `--help` flag from the context's settings.
    """
    context = Context(command, parent=parent_context, **command.context_settings)
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    if isinstance(command, TyperGroup):
        for subcommand in command.commands.values():
            if isinstance(subcommand, TyperCommand | TyperGroup):
                _hide_flag_types(subcommand, context)
