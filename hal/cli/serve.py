"""`hal serve`."""

import contextlib
import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from hal._checks import check_name, did_you_mean
from hal.cli.output import json_option, print_json, say
from hal.errors import HalError, NotFoundError
from hal.ipc.server.server import Server, _stopped_by_signals

_AT_LEAST_ONE = click.IntRange(min=1)


def _keywords(_context: object, _parameter: object, pairs: tuple[str, ...]) -> dict[str, Any]:
    keywords = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            keywords[key] = json.loads(text)
        except ValueError:
            keywords[key] = text
    return keywords


@click.command()
@click.argument("target")
@click.option("--name", required=True, metavar="NAME", help="What clients give hal.connect().")
@click.option(
    "--arg",
    "keywords",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_keywords,
    help="An argument for the class. VALUE is JSON, or else text. May be repeated.",
)
@click.option("--threads", type=_AT_LEAST_ONE, metavar="N", help="How many calls run at once.")
@click.option("--max-clients", type=_AT_LEAST_ONE, metavar="N", help="How many may be connected.")
@click.option(
    "--pool-bytes",
    type=click.IntRange(min=0),
    metavar="N",
    help="The most shared memory for large replies.",
)
@click.option("--allow-pickle", is_flag=True, help="Load the classes that arguments name.")
@json_option
def serve(target: str, name: str, keywords: dict[str, Any], as_json: bool, **options: Any) -> None:
    """Serve an object or an ONNX model, until SIGTERM or Ctrl-C.

    TARGET is package.module:Class, which may be in the working directory, or model.onnx.
    """
    check_name("server", name)
    options = {key: value for key, value in options.items() if value is not None}
    stdout = sys.stdout
    with contextlib.ExitStack() as stack:
        if as_json:  # the object may print
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        served = _load(target, keywords)
        if isinstance(served, contextlib.AbstractContextManager):
            with _users_code(f"Entering {target}"):
                entered = stack.enter_context(served)
            served = served if entered is None else entered
        with Server(served, name, **options) as server, _stopped_by_signals(server):
            # Only now, so that whoever waits for this line may connect, or signal, at once.
            with contextlib.redirect_stdout(stdout):
                if as_json:
                    print_json({"name": name, "pid": os.getpid()})
                else:
                    say(f"Serving {target} as {name!r}, in process {os.getpid()}. Ctrl-C stops it.")
            server.run()


def _load(target: str, keywords: dict[str, Any]) -> object:
    if target.lower().endswith((".onnx", ".ort")):
        from hal.contrib.onnx.service import OnnxService

        return OnnxService(target, **keywords)
    found = _find(target)
    # Not whatever is callable: so is many a model that is ready to be served.
    if isinstance(found, type | functools.partial) or inspect.isroutine(found):
        with _users_code(f"Calling {target}"):
            return found(**keywords)
    if keywords:
        raise ValueError(f"{target} is an object that has been made already, so it takes no --arg.")
    return found


def _find(target: str) -> Any:
    module, _, attributes = target.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *attributes.split("."))):
        raise click.UsageError(f"{target!r} is neither package.module:Class nor model.onnx.")
    sys.path.insert(0, os.getcwd())
    with _users_code(f"Importing {module}"):
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # it is there, and lacks something else
            found = None
    if found is None:
        hint = "Leave out the .py." if module.endswith(".py") else "Check its name, or install it."
        raise NotFoundError(f"There is no module {module!r}, here or installed. {hint}")
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            hint = did_you_mean(attribute, dir(found)) or "Name a class, a function or an object."
            raise NotFoundError(f"{target} does not exist: there is no {attribute!r}. {hint}")
        found = getattr(found, attribute)
    return found


@contextlib.contextmanager
def _users_code(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise HalError(
            f"{action} raised {type(error).__name__}: {str(error).rstrip('.')}. "
            "`hal --traceback serve ...` shows where."
        ) from error
