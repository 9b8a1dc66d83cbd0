"""The `users` commands, which manage the accounts for the console and the API."""

import sys
from datetime import timedelta
from typing import Annotated, Literal

from typer import Argument, Option, Typer, prompt

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, JsonFlag
from toponode.cli.output import format_local_time, print_json_array, print_table

app = Typer(help="Manage the accounts for the console and the API.", no_args_is_help=True)

_NameArgument = Annotated[str, Argument(metavar="NAME", help="The user name.")]


@app.command("add")
def add_account(
    name: _NameArgument,
    role: Literal["viewer", "operator"] = Option(
        "viewer", "--role", help="A viewer sees jobs. An operator can also change them."
    ),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Add an account. The password is read from a prompt, or from standard input."""
    from toponode.admin.accounts import add_user
    from toponode_db.accounts import UserRole

    with open_context(config_path) as context:
        add_user(context.database, context.actor, name, UserRole(role), _read_password())
        print(f"Added {name} as {role}. The console is at {context.settings.console.url}")


@app.command("password")
def change_password(name: _NameArgument, config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Set an account's password, and end its sessions.

    The password is read from a prompt, or from standard input.
    """
    from toponode.admin.accounts import set_password

    with open_context(config_path) as context:
        set_password(context.database, context.actor, name, _read_password())
    print(f"Set the password of {name}.")


@app.command("list")
def list_accounts(
    *, config_path: ConfigOption = DEFAULT_CONFIG_PATH, as_json: JsonFlag = False
) -> None:
    """List the accounts with their roles."""
    from toponode.admin.accounts import FIRST_USER_HINT
    from toponode.admin.serializers import serialize_user
    from toponode_db import accounts

    with open_context(config_path) as context:
        users = accounts.list_users(context.database)
    if as_json:
        print_json_array(map(serialize_user, users))
    elif users:
        rows = [(user.name, user.role, format_local_time(user.created_at)) for user in users]
        print_table([("NAME", "ROLE", "ADDED"), *rows])
    else:
        print(f"There is no account yet. {FIRST_USER_HINT}")


@app.command("remove")
def remove_account(name: _NameArgument, config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    """Remove an account. Its sessions and its API token stop working immediately."""
    from toponode.admin.accounts import normalize_user_name
    from toponode_db import accounts

    with open_context(config_path) as context:
        accounts.remove_user(context.database, context.actor, normalize_user_name(name))
    print(f"Removed {name}.")


@app.command("token")
def issue_token(
    name: _NameArgument,
    lifetime_days: int = Option(
        365, "--days", min=1, max=3650, metavar="DAYS", help="The token's lifetime in days."
    ),
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Print a new API token that has the account's role. This revokes its previous token."""
    from toponode.admin.accounts import issue_key
    from toponode_db.accounts import KeyKind

    lifetime = timedelta(days=lifetime_days)
    with open_context(config_path) as context:
        token = issue_key(
            context.database, context.actor, name, KeyKind.TOKEN, lifetime, days=lifetime_days
        )
    print(token)


def _read_password() -> str:
    """Prompt twice for a password on a terminal, or else read one line of standard input."""
    if sys.stdin.isatty():
        return str(prompt("Password", hide_input=True, confirmation_prompt=True))
    return sys.stdin.readline().rstrip("\r\n")
