"""`hal ls`, `show`, `rm` and `gc`: what has a name in shared memory."""

import reprlib
import time
from dataclasses import asdict, replace
from typing import Any

import click
import numpy as np

from hal._checks import did_you_mean
from hal.cli import health
from hal.cli.output import format_age, format_size, json_option, note, print_json, print_table, say
from hal.contrib.files.leaves import Leaf, leaves_of
from hal.errors import NotFoundError
from hal.ipc.wire.signposts import list_names
from hal.plugin import BundleInfo
from hal.shared import bundles
from hal.shared.reading import sketch
from hal.tree.records import NeedsCodeError

_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List this user's bundles and servers, and what each server has done."""
    readings = health.read_all(infos := _listed())
    infos = [_with_use(info, readings) for info in infos]
    if as_json:
        print_json([{**_as_document(info), **_stats_of(info, readings)} for info in infos])
    elif infos:
        _print_infos(infos)
        if readings:
            say("")
            health.print_servers(readings)
    else:
        say("There are no bundles and no servers.")


@click.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Describe a bundle and each of its leaves, or a server, its replicas and its methods."""
    info = _find(name, _listed())  # before attaching, which would count as a use
    info = _with_use(info, readings := health.read_all([info]))
    try:
        leaves = leaves_of(sketch(name)) if info.kind == "bundle" else []
    except NeedsCodeError:
        leaves = []
        note("Its leaves are not shown, since it holds objects that only a program can load.")
    first_of: dict[int, Leaf] = {}
    documents = [_describe(leaf, first_of.setdefault(id(leaf.value), leaf)) for leaf in leaves]
    if as_json:
        print_json({**_as_document(info), **_stats_of(info, readings), "leaves": documents})
        return
    _print_infos([info])
    if readings:
        health.print_details(readings[name].stats)
    if documents:
        say("")
        print_table(("leaf", "type", "shape or value", "size"), map(_as_row, documents))


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--missing-ok", is_flag=True, help="Pass over a name that no bundle has.")
@json_option
def rm(names: tuple[str, ...], missing_ok: bool, as_json: bool) -> None:
    """Remove bundles. Their readers keep their arrays."""
    infos = _listed()
    if missing_ok:
        present = {info.name for info in infos if info.kind == "bundle"}
        names = tuple(name for name in names if name in present)
    # All are found first, so that a misspelt name removes nothing.
    doomed = [_find(name, infos) for name in dict.fromkeys(names)]
    for info in doomed:
        if info.kind == "server":
            how = f"with `kill {info.pid}`" if info.pid else "from its own PID namespace"
            raise ValueError(f"{info.name!r} is a server, not a bundle. Stop it {how}.")
    for info in doomed:
        bundles.unlink(info.name, missing_ok=True)
    if as_json:
        print_json(list(map(_as_document, doomed)))
        return
    for info in doomed:
        later = ", which goes back once it is no longer in use" if info.in_use else ""
        say(f"Removed {info.name!r}: {format_size(info.nbytes)}{later}.")


@click.command()
@json_option
def gc(as_json: bool) -> None:
    """Free the shared memory that killed processes left."""
    freed = bundles.gc()
    if as_json:
        print_json({"freed": freed})
    else:
        say(f"Freed {format_size(freed)}.")


def _listed() -> list[BundleInfo]:
    infos = [bundles.with_device(info) if info.kind == "bundle" else info for info in list_names()]
    return sorted(infos, key=lambda info: (info.kind, info.name))


def _find(name: str, infos: list[BundleInfo]) -> BundleInfo:
    """A bundle comes before a server of the same name."""
    for info in infos:
        if info.name == name:
            return info
    hint = did_you_mean(name, (info.name for info in infos)) or "`hal ls` lists what there is."
    raise NotFoundError(f"There is no bundle or server {name!r}. {hint}")


def _with_use(info: BundleInfo, readings: dict[str, health.Reading]) -> BundleInfo:
    """The clients of a server with replicas connect to those, where its backend does not look."""
    reading = readings.get(info.name) if info.kind == "server" else None
    return (
        info if reading is None or reading.in_use is None else replace(info, in_use=reading.in_use)
    )


def _stats_of(info: BundleInfo, readings: dict[str, health.Reading]) -> dict[str, Any]:
    if info.kind != "server":
        return {}
    return {"stats": asdict(readings[info.name].stats) if info.name in readings else None}


def _age(info: BundleInfo) -> float:
    return max(time.time() - info.created, 0.0)


def _as_document(info: BundleInfo) -> dict[str, Any]:
    return {**asdict(info), "age": round(_age(info), 3)}


def _print_infos(infos: list[BundleInfo]) -> None:
    def row(info: BundleInfo) -> tuple[str, ...]:
        if info.kind == "server":
            end = f"process {info.pid} stops" if info.pid else "its process stops"
        else:
            end = "removed" if info.persists else "unused"
        size, age = format_size(info.nbytes), format_age(_age(info))
        kind = info.kind if info.device is None else f"{info.kind} on {info.device}"
        return info.name, kind, size, age, _ANSWERS[info.in_use], end

    print_table(("name", "kind", "size", "age", "in use", "kept until"), map(row, infos))


def _describe(leaf: Leaf, first: Leaf) -> dict[str, Any]:
    """`first` is the first leaf that is the same object."""
    value, place = leaf.value, {"name": leaf.name, "keys": leaf.keys}
    if not isinstance(value, np.ndarray):
        return {**place, "type": type(value).__name__, "repr": _brief.repr(value)}
    form = {"dtype": str(value.dtype), "shape": value.shape, "nbytes": value.nbytes}
    return {**place, "type": "array", **form, "tied_to": None if first is leaf else first.name}


def _as_row(leaf: dict[str, Any]) -> tuple[str, ...]:
    name = leaf["name"] if leaf["keys"] else "(the whole tree)"
    if "repr" in leaf:
        return name, leaf["type"], leaf["repr"], ""
    tie = leaf["tied_to"]
    size = format_size(leaf["nbytes"]) if tie is None else f"tied to {tie}"
    return name, leaf["dtype"], str(leaf["shape"]), size
