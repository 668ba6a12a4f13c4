"""`hal publish` and `hal save`."""

import reprlib
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hal._checks import check_name
from hal.cli.output import counted, format_size, json_option, note, print_json, progress_bar, say
from hal.contrib.files.locating import locate
from hal.contrib.files.publishing import publish_path
from hal.contrib.files.saving import save_bundle
from hal.errors import AlreadyExistsError

if TYPE_CHECKING:
    from hal.device.device import Device

_PATH = click.Path(readable=False, path_type=Path)


@click.command()
@click.argument("source")
@click.option("--name", required=True, metavar="NAME", help="The bundle's name.")
@click.option("--replace", is_flag=True, help="Take the name from a bundle that has it.")
@click.option("--metadata", is_flag=True, help="Keep the file's metadata, as __metadata__.")
@click.option("--device", metavar="BACKEND[:N]", help="Put the arrays in this device's memory.")
@json_option
def publish(
    source: str, name: str, replace: bool, metadata: bool, device: str | None, as_json: bool
) -> None:
    """Copy a file's arrays into a bundle, kept until `hal rm`.

    SOURCE is a safetensors, PyTorch, GGUF, .npz or .npy file, a sharded model's *.index.json, a
    model's folder, or a repository on Hugging Face: OWNER/NAME[@REVISION][/FILE].
    """
    check_name("bundle", name)
    path = locate(source)  # first, since a download draws its own progress bar
    try:
        with _opened(device) as opened, progress_bar(f"Publishing {name}") as progress:
            bundle, arrays, notes = publish_path(
                name,
                path,
                replace=replace,
                persist=True,
                metadata=metadata,
                device=opened,
                progress=progress,
            )
    except AlreadyExistsError as error:
        raise AlreadyExistsError(
            f"There is already a bundle {name!r}. Pass --replace, or remove it with `hal rm`."
        ) from error
    bundle.close()
    if as_json:
        print_json({"name": name, "arrays": arrays, "nbytes": bundle.nbytes, "metadata": notes})
    else:
        where = "" if opened is None else f" on {opened.info.id}"
        say(f"Published {name!r}{where}: {counted(arrays, 'array')}, {format_size(bundle.nbytes)}.")
    if notes and not metadata:
        note(f"Left out the metadata {reprlib.repr(notes)}. --metadata keeps it.")


@click.command()
@click.argument("name")
@click.argument("file", type=_PATH)
@click.option("--replace", is_flag=True, help="Overwrite FILE if it exists.")
@click.option("--arrays-only", is_flag=True, help="Leave out the leaves that are not arrays.")
@json_option
def save(name: str, file: Path, replace: bool, arrays_only: bool, as_json: bool) -> None:
    """Write a bundle to a .safetensors, .npz or .npy file.

    The keys of a nested tree are joined with dots.
    """
    with _unwinding_on_signals(), progress_bar(f"Saving {name}") as progress:
        done = save_bundle(name, file, replace=replace, arrays_only=arrays_only, progress=progress)
    if as_json:
        print_json({"name": name, "file": str(file), **done._asdict()})
    else:
        say(f"Saved {file}: {counted(done.arrays, 'array')}, {format_size(done.nbytes)}.")
    if done.is_flattened:
        note("The file holds a flat dict: nested keys and indices are joined with dots.")
    if done.left_out:
        more = f" and {len(done.left_out) - 1:,} more" if done.left_out[1:] else ""
        note(f"Left out what is not an array: {done.left_out[0]}{more}.")


def _opened(device: str | None) -> "AbstractContextManager[Device | None]":
    if device is None:
        return nullcontext()
    from hal.opening import open as open_device

    return open_device(device)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default these end the process at once, which would leave the temporary file behind."""
    taken = [n for n in (signal.SIGHUP, signal.SIGTERM) if signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
