"""The `torchpose-data` command. Each command is a thin wrapper of one function."""

import io
import re
import sys
import warnings
from typing import Annotated

import typer

from ..core.errors import ConfigError, DataError, escape_text
from ..version import __version__
from . import caffe, commands

# Torch reports a dead worker as a plain RuntimeError, so only the message identifies it.
_WORKER_ERROR = re.compile(r"(DataLoader|loader|a) worker ")

app = typer.Typer(
    help="Training data for pose estimation in PyTorch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(commands.app)
app.add_typer(caffe.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _print_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print(escape_text(f"warning: {message}"), file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the console's encoding may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            app()
    except (ConfigError, DataError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(escape_text(f"error: {error}"))
    except RuntimeError as error:
        if not _WORKER_ERROR.match(str(error)):
            raise
        sys.exit(f"error: {error}")
