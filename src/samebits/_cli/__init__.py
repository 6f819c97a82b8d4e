"""The command line. Each module here holds one `command`, and imports torch only when it runs."""

import sys
from importlib import import_module, metadata
from typing import Annotated

import typer

from samebits._core.errors import UsageError
from samebits._report.output import checked_output
from samebits._report.terminal import printable

_COMMANDS = (
    *("run", "list", "show", "replay", "explain"),
    *("compare", "report", "export"),
    *("model", "locate", "probe", "diagnose", "calibrate"),
)

app = typer.Typer(
    help="Measure whether inference kernels give the same bits however the work is scheduled.",
    epilog="Exit status: 0 fine; 1 a broken claim, wrong answer, crash, regression or fault; "
    "2 bad usage or input, or a failed write; 3 inconclusive; 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name in _COMMANDS:
    _command = import_module(f"{__name__}.{_name}").command
    # Given explicitly, a summary is wrapped; otherwise it is cut short.
    app.command(_name, short_help=_command.__doc__.splitlines()[0])(_command)


def _print_version(asked: bool) -> None:
    if asked:
        installed = next(iter(metadata.distributions(name="samebits")), None)
        print(f"samebits {installed.version if installed else '(not installed)'}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        with checked_output():
            app(prog_name="samebits")
    except UsageError as error:
        with checked_output():
            print(f"samebits: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
