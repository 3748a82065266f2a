"""The programs that the package installs, with their commands, arguments and flags."""

import tomllib
from pathlib import Path
from pkgutil import resolve_name

import click

import jobs


def facts():
    # The installed metadata is today's, also while a release's code runs.
    project = tomllib.loads((Path(jobs.__file__).parents[1] / "pyproject.toml").read_text())["project"]
    scripts = {name: resolve_name(path) for name, path in project["scripts"].items()}
    for name, program in scripts.items():
        yield f"program {name}", "jobsctl" if program is scripts["jobsctl"] else "another"
    for name in project["optional-dependencies"]:
        yield f"extra {name}", "exists"
    yield from _command(scripts["jobsctl"], "jobsctl", None)


def _command(command, path, parent):
    context = click.Context(command, parent, **command.context_settings)
    parameters = [each.to_info_dict() for each in command.get_params(context)]
    arguments = [each for each in parameters if each["param_type_name"] == "argument"]
    labelled = [(f"argument-{place}", each) for place, each in enumerate(arguments, 1)]
    for each in parameters:
        if each not in arguments:
            labelled += [(flag, each) for flag in sorted(each["opts"] + each["secondary_opts"])]
    yield path, " ".join(["needs:", *(label for label, each in labelled if each["required"])])
    for label, parameter in labelled:
        yield from _parameter(f"{path} {label}", parameter)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command(command.get_command(context, name), f"{path} {name}", context)


def _parameter(label, parameter):
    yield label, "a switch" if parameter.get("is_flag") else "takes a value"
    if parameter["multiple"] or parameter["nargs"] == -1:
        yield f"{label} repeats", "yes"
    if (
        (default := parameter["default"]) not in (None, "", ())
        and default is not False
        and not callable(default)
    ):
        yield f"{label} default", str(default)
    if parameter["envvar"]:
        yield f"{label} from {parameter['envvar']}", "is read"
    for choice in parameter["type"].get("choices", ()):
        yield f"{label} {choice}", "is a choice"
