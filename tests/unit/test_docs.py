"""Checks that the commands, settings, links and reason codes in the manual match the code."""

import re
import tomllib
from pathlib import Path

import pytest
import typer

from tests.support.images import create_topogram, save_dicom_file
from toponode.cli import app
from toponode.settings.keys import list_keys
from toponode_db.reasons import ReasonCode

REPOSITORY_ROOT = Path(__file__).parents[2]
README_PATH = REPOSITORY_ROOT / "README.md"
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
DOCS_PAGES = sorted(DOCS_DIRECTORY.glob("*.md"))
ALL_PAGES = [README_PATH, *DOCS_PAGES]

for_each_page = pytest.mark.parametrize("page_path", ALL_PAGES, ids=lambda path: path.name)


def read_with_joined_lines(page_path):
    """Return the text of a page, with shell continuation lines joined."""
    return page_path.read_text().replace("\\\n", " ")


def list_anchors(page_path):
    headings = re.findall(r"(?m)^#+ (.*)", page_path.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def iter_dotted_keys(toml_table, prefix=""):
    """Yield every key of `toml_table` and of its nested tables, such as "listen.port"."""
    for key, value in toml_table.items():
        yield prefix + key
        children = value if isinstance(value, list) else [value]
        for child in children:
            if isinstance(child, dict):
                yield from iter_dotted_keys(child, f"{prefix}{key}.")


@for_each_page
def test_page_uses_only_existing_commands_and_options(page_path):
    page_text = read_with_joined_lines(page_path)
    for command_line in re.findall(r"(?m)(?:^|`)toponode ([a-z][^`#\n]*)", page_text):
        cli_command = typer.main.get_command(app)
        arguments = command_line.split()
        while arguments and hasattr(cli_command, "commands"):
            cli_command = cli_command.commands[arguments.pop(0)]
        defined_options = {name for parameter in cli_command.params for name in parameter.opts}
        used_options = {argument for argument in arguments if argument.startswith("--")}
        assert used_options <= defined_options | {"--help"}, command_line


@for_each_page
def test_page_uses_only_existing_make_targets(page_path):
    page_text = read_with_joined_lines(page_path)
    makefile_text = (REPOSITORY_ROOT / "Makefile").read_text()
    for target in re.findall(r"(?m)(?:^|`)make ([a-z-]+)(?:`|$| +[#A-Z])", page_text):
        assert f"\n{target}:" in makefile_text, target


@for_each_page
def test_page_links_resolve(page_path):
    page_text = read_with_joined_lines(page_path)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page_text):
        linked_path = page_path.parent / target if target else page_path
        assert linked_path.exists(), target
        if anchor:
            assert anchor in list_anchors(linked_path), f"{target}#{anchor}"


@for_each_page
def test_page_uses_only_existing_settings(page_path):
    page_text = page_path.read_text()
    defined_keys = set(list_keys())
    section_pattern = "|".join({key.split(".")[0] for key in defined_keys if "." in key})
    used_keys = set(re.findall(rf"`((?:{section_pattern})\.[a-z_.]+)[` ]", page_text))
    for toml_block in re.findall(r"```toml\n(.*?)```", page_text, re.DOTALL):
        used_keys.update(iter_dotted_keys(tomllib.loads(toml_block)))
    used_keys.discard("model.primary")  # This is an audit action, not a setting.
    assert used_keys <= defined_keys

    assigned_names = set(re.findall(r"`([a-z_]+) = ", page_text))
    assert assigned_names <= {key.rpartition(".")[2] for key in defined_keys}


def test_settings_page_lists_exactly_the_defined_keys():
    keys = list_keys()
    leaf_keys = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (DOCS_DIRECTORY / "settings.md").read_text())
    assert set(re.findall("`(.*?)`", " ".join(first_cells))) == leaf_keys


def test_readme_links_to_every_page():
    readme_text = README_PATH.read_text()
    for page_path in DOCS_PAGES:
        assert f"(docs/{page_path.name})" in readme_text


def test_manual_mentions_every_command():
    manual_text = "".join(page_path.read_text() for page_path in ALL_PAGES)
    for command_name in typer.main.get_command(app).commands:
        assert f"toponode {command_name}" in manual_text


def test_model_page_example_classifies_topogram(tmp_path, monkeypatch, capsys):
    save_dicom_file(create_topogram("large"), tmp_path / "scout.dcm")
    monkeypatch.chdir(tmp_path)
    page_text = (DOCS_DIRECTORY / "model.md").read_text()

    exec(re.search(r"```python\n(.*?)```", page_text, re.DOTALL)[1])

    assert capsys.readouterr().out.startswith("polyp_found large")


def test_queue_page_lists_every_reason_code():
    table_text = (DOCS_DIRECTORY / "queue.md").read_text().partition("| `reason_code` of")[2]
    assert set(re.findall(r"`([a-z_]+)`", table_text)) == set(ReasonCode)
