"""`hal devices`."""

from dataclasses import asdict

import click

from hal._native import compiled, why_plain
from hal.cli.output import format_size, json_option, one_line, print_json, print_table, say
from hal.config import backend_choice, isolation_choice
from hal.device.selection import choose, survey
from hal.errors import HalError
from hal.plugin.discovery import Host, configured_host, hooks_as_host


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the devices, and say which one hal.open() takes.

    For each backend that cannot run, it says why and how to fix that. It does the same for the
    compiled core. If a host backend has been named, it says what that supplies.
    """
    infos, failures = survey()
    chosen = origin = isolated = failure = None
    try:
        choice, isolated = backend_choice(None), isolation_choice(None)
        origin = None if choice is None else choice.origin
        chosen = choose(choice, quiet=True)[1].id
    except HalError as error:
        failure = error  # the list comes first, since it shows what could be chosen instead
    host, roles = Host(), ""
    try:
        named = configured_host()
        host, roles = named, " and the ".join(hooks_as_host(named).roles)
    except HalError as error:
        failure = failure or error
    if as_json:
        print_json(
            {
                "devices": [{"id": info.id, **asdict(info)} for info in infos],
                "chosen": chosen,
                "chosen_by": origin,
                "isolated": isolated,
                "host_backend": host.name or None,
                "host_backend_by": host.origin or None,
                "unavailable": failures,
                "compiled": compiled,
                "why_not_compiled": why_plain,
            }
        )
    else:
        rows = [
            (
                info.id,
                info.name,
                format_size(info.memory),
                "chosen" if info.id == chosen else "software: only by name" * info.software,
            )
            for info in infos
        ]
        print_table(("device", "name", "memory", "note"), rows)
        say("")
        if chosen is not None:
            reason = origin or "default. HAL_BACKEND, or `backend` in hal.toml, names another"
            say(f"{chosen}{', isolated,' if isolated else ''} is chosen by {reason}.")
        if host.name:
            say(f"The host backend {host.name}, chosen by {host.origin}, supplies the {roles}.")
        for name, why in failures.items():
            say(f"{name} cannot run: {one_line(why)}")
        if why_plain is None:
            say("The compiled core is in use.")
        else:
            say(f"The compiled core is not in use, so calls are slower: {one_line(why_plain)}")
    if failure is not None:
        raise failure
