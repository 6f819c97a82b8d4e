"""The command line. Each module here holds one `command`, and imports torch only when it runs."""

import sys
from importlib import import_module
from io import TextIOWrapper

import typer

from samebits._core.errors import UsageError
from samebits._report.terminal import printable

_COMMANDS = (
    *("run", "list", "show", "replay", "explain"),
    *("compare", "report", "export"),
    *("model", "locate", "probe", "diagnose", "calibrate"),
)

app = typer.Typer(
    help="Measure whether inference kernels give the same bits however the work is scheduled.",
    epilog="Exit status: 0 fine; 1 a broken claim, wrong answer, crash, regression or fault; "
    "2 bad usage or input; 3 inconclusive.",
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


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack × or µ
    try:
        app(prog_name="samebits")
    except UsageError as error:
        print(f"samebits: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
