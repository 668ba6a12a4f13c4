"""The command itself, and how each way of failing ends."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import click

from hal.cli.conform import conform
from hal.cli.devices import devices
from hal.cli.files import publish, save
from hal.cli.health import top
from hal.cli.names import gc, ls, rm, show
from hal.cli.output import note, one_line
from hal.cli.serve import serve
from hal.errors import HalError


class _Failure(click.ClickException):
    def show(self, file: IO[Any] | None = None) -> None:
        note(one_line(self.message))


class _UsageFailure(_Failure):
    exit_code = 2


class _Group(click.Group):
    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale lacks
        with _short_usage_errors():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _short_usage_errors():
            try:
                try:
                    return super().invoke(ctx)
                finally:
                    sys.stdout.flush()  # at exit, a closed pipe would be reported
            except KeyboardInterrupt:
                ctx.exit(128 + signal.SIGINT)
            except (click.UsageError, click.exceptions.Exit, BrokenPipeError):
                raise  # click ends quietly on a closed pipe
            except Exception as error:
                if ctx.params["traceback"]:
                    raise
                raise _Failure(_explain(error)) from error


@contextmanager
def _short_usage_errors() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "hal"
        raise _UsageFailure(f"{error.format_message()} See `{command} --help`.") from error


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, HalError | ImportError | TypeError | ValueError):
        return str(error)
    return f"{type(error).__name__}: {error}. `hal --traceback ...` shows where."


@click.group(
    "hal",
    cls=_Group,
    commands=[devices, publish, save, ls, show, top, rm, gc, serve, conform],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="plughal", message="%(package)s %(version)s")
@click.option("--traceback", is_flag=True, help="Show an error's traceback.")
def main(traceback: bool) -> None:
    """Share arrays between processes, serve objects, and see what is there."""
