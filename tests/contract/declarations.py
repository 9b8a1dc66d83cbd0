"""Collects the interfaces that the product declares: commands, settings, routes and Python names.

This is the only module of the contract test that imports the product's internal names. Each import
provides a declaration that no command prints in a machine-readable form.
"""

import json
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import typer
from fastapi import FastAPI
from pydantic import TypeAdapter

from toponode.admin.audit_messages import ACTION_CATEGORIES
from toponode.cli import app
from toponode.console.app import create_app
from toponode.settings.loader import load_settings
from toponode.settings.schema import Settings

AUDIT_PAGE = Path(__file__).parents[2] / "docs/audit.md"


def collect_commands(command=None, name="toponode"):
    """Map the full name of every command and command group to its parameters."""
    command = command or typer.main.get_command(app)
    commands = {name: describe_command(command)}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        commands |= collect_commands(subcommand, f"{name} {subcommand_name}")
    return commands


def describe_command(command):
    """Describe options by spelling and arguments by position, never by their Python names."""
    description = {}
    required = []
    position = 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            position += 1
            spellings = [f"argument {position}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in spellings:
            description[spelling] = describe_parameter(parameter)
        if parameter.required:
            required.append(spellings[0])
    for spelling in command.context_settings.get("help_option_names", []):
        description[spelling] = ["flag"]
    # A string is compared exactly, so a new required parameter is reported as incompatible.
    description["required"] = ", ".join(sorted(required))
    return description


def describe_parameter(parameter):
    """List the types, choices, limits and default of a command parameter."""
    schema = TypeAdapter(parameter.type_descriptor.annotation).json_schema()
    if parameter.default is not None:
        schema["default"] = json.loads(json.dumps(parameter.default, default=str))
    constraints = describe_schema(schema, schema, is_required=parameter.required)
    if getattr(parameter, "is_flag", False):
        constraints.append("flag")
    for limit_name in ("min", "max"):
        if (limit := getattr(parameter, limit_name)) is not None:
            constraints.append(f"{limit_name} {limit}")
    declaration = parameter.type_descriptor.parameter_info
    if not declaration.case_sensitive:
        constraints.append("case-insensitive")
    constraints.extend(f"format {date_format}" for date_format in declaration.formats or [])
    return constraints


def collect_settings():
    """Map every dotted settings key to its types, choices and default."""
    schema = Settings.model_json_schema()
    return describe_properties(schema, schema)


def resolve_schema(schema, document):
    """Yield `schema`, and every schema that it includes by reference, union or array items."""
    yield schema
    nested_schemas = [*schema.get("anyOf", []), *schema.get("oneOf", [])]
    if "items" in schema:
        nested_schemas.append(schema["items"])
    if "$ref" in schema:
        target = document
        for segment in schema["$ref"].split("/")[1:]:
            target = target[segment]
        nested_schemas.append(target)
    for nested_schema in nested_schemas:
        yield from resolve_schema(nested_schema, document)


def describe_schema(schema, document, *, is_required):
    """List the types, choices and default of one value in a JSON Schema `document`."""
    constraints = {"required"} if is_required else set()
    for variant in resolve_schema(schema, document):
        if variant.get("type", "null") != "null":
            constraints.add(variant["type"])
        if "const" in variant:
            constraints.add(f"={variant['const']}")
        constraints.update(f"={choice}" for choice in variant.get("enum", []))
    default = schema.get("default")
    # The default of a section repeats the defaults of its keys, and grows with each new key.
    if not is_required:
        constraints.add("optional" if isinstance(default, dict) else f"default {default!r}")
    return sorted(constraints)


def describe_properties(schema, document, prefix=""):
    """Describe every property under `schema`, by its dotted name."""
    properties = {}
    for variant in resolve_schema(schema, document):
        for name, property_schema in variant.get("properties", {}).items():
            is_required = name in variant.get("required", [])
            properties[prefix + name] = describe_schema(
                property_schema, document, is_required=is_required
            )
            properties |= describe_properties(property_schema, document, f"{prefix}{name}.")
    return properties


def index_operations(openapi):
    """Map "METHOD /path" to each operation of an OpenAPI document."""
    return {
        f"{method.upper()} {path}": operation
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
    }


def describe_request(operation, openapi):
    """Describe the path, query and body parameters of an OpenAPI operation."""
    parameters = {
        f"{parameter['in']} {parameter['name']}": describe_schema(
            parameter["schema"], openapi, is_required=parameter["required"]
        )
        for parameter in operation.get("parameters", [])
    }
    for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
        prefix = "body " if media_type == "application/json" else "form "
        parameters |= describe_properties(body["schema"], openapi, prefix)
    return parameters


def describe_openapi(openapi):
    """Describe the operations and the named schemas of the served OpenAPI document."""
    operations = {
        route: describe_request(operation, openapi)
        | {"operation ID": operation["operationId"], "statuses": sorted(operation["responses"])}
        for route, operation in index_operations(openapi).items()
    }
    schemas = {
        name: sorted(schema.get("properties") or schema.get("enum", []))
        for name, schema in openapi["components"]["schemas"].items()
    }
    return {"operations": operations, "schemas": schemas}


def collect_console_routes(config_path, database):
    """Describe the routes for browsers, which the served OpenAPI document omits."""
    settings = load_settings(config_path)
    published_routes = index_operations(create_app(settings, database).openapi())
    include_router = FastAPI.include_router

    def include_router_in_schema(application, router, **options):
        include_router(application, router, **options | {"include_in_schema": True})

    with patch.object(FastAPI, "include_router", include_router_in_schema):
        openapi = create_app(settings, database).openapi()
    return {
        route: describe_request(operation, openapi)
        for route, operation in index_operations(openapi).items()
        if route not in published_routes
    }


def collect_audit_actions():
    """List the actions that each `--action` category selects, and those that the manual names."""
    documented = set()
    prefix = ""
    for name in re.findall(r"`([a-z_.]+)`", AUDIT_PAGE.read_text(encoding="utf-8")):
        # The manual abbreviates actions with one prefix as `delivery.pending`, `.sent`.
        prefix = name.partition(".")[0] or prefix
        documented.add(prefix + name if name.startswith(".") else name)
    actions = {action for category in ACTION_CATEGORIES.values() for action in category}
    return {
        "categories": {name: sorted(category) for name, category in ACTION_CATEGORIES.items()},
        "documented": sorted(actions & documented),
    }


def collect_python_names(topogram_path):
    """Run the example of docs/model.md on `topogram_path`, and locate the entry modules.

    The names are strings that the snapshot also contains, so that a refactoring tool cannot rename
    them here unnoticed.
    """
    names = [
        "toponode_model.bundle:open_bundle",
        "toponode_model.classifier:Classifier",
        "toponode_model.classifier:Classifier.assess",
        "toponode_model.dicom:read_dicom",
        "toponode_model.topogram:read_topogram",
        "toponode.cli:main",
    ]
    load_bundle, classifier_class, assess_topograms, read_file, decode_topogram, _ = map(
        pkgutil.resolve_name, names
    )
    classifier = classifier_class(load_bundle("demo"))
    (assessment,) = assess_topograms(classifier, [decode_topogram(read_file(topogram_path))])
    attributes = {name: getattr(assessment, name) for name in ("verdict", "size", "probabilities")}
    main_modules = ["toponode.__main__", "toponode.console.__main__", "toponode.worker.__main__"]
    return {
        "callables": names,
        "assessment": {
            name: sorted(map(str, value)) if isinstance(value, dict) else str(value)
            for name, value in attributes.items()
        },
        "entry modules": [name for name in main_modules if find_spec(name)],
    }
