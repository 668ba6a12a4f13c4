"""Tables, JSON and progress bars. rich is slow to import, so only what draws imports it."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

_NUMERIC_COLUMNS = {"size", "memory", "age", "calls", "calls/s", "errors", "queued", "running"}
_NUMERIC_COLUMNS |= {"restarts", "p50", "p90", "p99", "max"}
#: Fitting takes half a millisecond a row.
_MOST_FITTED_ROWS = 1000

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a program.")


def print_json(document: Any) -> None:
    click.echo(json.dumps(document))


def say(text: str) -> None:
    click.echo(_printable(text))


def note(text: str) -> None:
    click.echo(f"hal: {_printable(text)}", err=True)


def one_line(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text.strip())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A terminal gets a table that is fitted to it. In a pipe, each row stays on one line."""
    cells = [list(map(_printable, row)) for row in rows]
    is_fitted = sys.stdout.isatty() and len(cells) <= _MOST_FITTED_ROWS
    lines = _fitted(columns, cells) if is_fitted else _aligned(columns, cells)
    click.echo("\n".join(line.rstrip(" ") for line in lines))


def _fitted(columns: Sequence[str], rows: list[list[str]]) -> list[str]:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, console = Table(box=None, pad_edge=False), Console()
    for column in columns:
        is_numeric = column in _NUMERIC_COLUMNS
        table.add_column(column.upper(), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # a str would be read as markup
    with console.capture() as drawn:
        console.print(table)
    return drawn.get().rstrip("\n").split("\n")


def _aligned(columns: Sequence[str], rows: list[list[str]]) -> Iterable[str]:
    from rich.cells import cell_len

    padded = []
    for column, *cells in zip(columns, map(str.upper, columns), *rows):
        width = max(map(cell_len, cells))
        pad = str.rjust if column in _NUMERIC_COLUMNS else str.ljust
        padded.append([pad(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    return map("  ".join, zip(*padded))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Give a function that takes the bytes just done, and the total. It draws on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(_printable(label), total=None)
        yield lambda done, total: bar.update(task, advance=done, total=total)


def format_size(nbytes: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} B"


def format_age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return f"{int(seconds)} s"


def format_duration(seconds: float) -> str:
    if seconds >= 60:
        return format_age(seconds)
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if seconds * scale < 100 else 0}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _printable(text: str) -> str:
    """Escape what would steer a terminal, reorder or hide text, or cannot be encoded."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
