"""`hal serve`."""

import contextlib
import json
import os
import sys
from typing import Any

import click

from hal._checks import check_name
from hal.cli import targets
from hal.cli.output import json_option, print_json, say
from hal.errors import RemoteError
from hal.ipc.wire.exceptions import as_own
from hal.serving.server import Server, stopped_by_signals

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
@click.option(
    "--max-queued",
    type=click.IntRange(min=0),
    metavar="N",
    help="Refuse further calls while so many wait.",
)
@click.option(
    "--replicas",
    type=_AT_LEAST_ONE,
    metavar="N",
    help="Serve from so many processes, and replace any that dies.",
)
@click.option(
    "--call-timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Replace a replica in which a call runs for longer. It implies --replicas 1.",
)
@click.option("--replace", is_flag=True, help="Take the name over from a live server.")
@json_option
def serve(target: str, name: str, keywords: dict[str, Any], as_json: bool, **options: Any) -> None:
    """Serve an object or an ONNX model, until SIGTERM or Ctrl-C.

    TARGET is package.module:Class, which may be in the working directory, or model.onnx.
    """
    check_name("server", name)
    if not targets.is_target(target):
        raise click.UsageError(f"{target!r} is neither package.module:Class nor model.onnx.")
    options = {key: value for key, value in options.items() if value is not None}
    stdout = sys.stdout
    with contextlib.ExitStack() as stack:
        if as_json:  # the object may print
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if "replicas" in options or "call_timeout" in options:
            server = _with_replicas(name, {"replicas": 1, **options}, (target, keywords, as_json))
        else:
            server = Server(targets.enter(target, keywords, stack), name, **options)
        with server, stopped_by_signals(server):
            # Only now, so that whoever waits for this line may connect, or signal, at once.
            with contextlib.redirect_stdout(stdout):
                if as_json:
                    print_json({"name": name, "pid": os.getpid()})
                else:
                    say(f"Serving {target} as {name!r}, in process {os.getpid()}. Ctrl-C stops it.")
            server.run()


def _with_replicas(name: str, options: dict[str, Any], args: tuple[Any, ...]) -> Server:
    try:
        return Server(targets.enter_in_replica, name, args=args, **options)
    except RemoteError as error:
        raise as_own(error) from error.__cause__
