"""The entry point of the `cdssl` command: dispatch, signals and exit codes."""

import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from cdssl_plugin.cli.overview import format_overview
from cdssl_plugin.errors import UserError, format_unknown_name
from cdssl_plugin.utils.logging import enable_console_logging

_HELP_FLAGS = frozenset({"-h", "--help"})
_SIGNAL_EXIT_CODE_BASE = 128


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that it causes the same cleanup as Ctrl-C."""


def _raise_terminated(signal_number: int, frame: FrameType | None) -> None:
    raise _Terminated


def _dispatch_command(arguments: Sequence[str]) -> None:
    from cdssl_plugin import api
    from cdssl_plugin.cli.registry import COMMANDS

    name, *command_arguments = arguments
    if name not in COMMANDS:
        raise UserError(format_unknown_name("command", name, COMMANDS))
    command = COMMANDS[name]
    # After `cdssl solo SCRIPT`, --help belongs to the script.
    if _HELP_FLAGS.intersection(command_arguments[:1] if name == "solo" else command_arguments):
        print(command.format_help(name))
        return

    os.environ["MPLBACKEND"] = "agg"  # A notebook exports a backend that may not be installed.
    enable_console_logging()
    api.command_line[:] = arguments
    try:
        command.run(command_arguments)
    finally:
        api.command_line.clear()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, which default to `sys.argv[1:]`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] in _HELP_FLAGS:
        print(format_overview())
        return
    previous_handler = signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        _dispatch_command(arguments)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        from cdssl_plugin.cli.registry import COMMANDS

        command = COMMANDS.get(arguments[0])
        hint = " The same command resumes from the last checkpoint."
        print(f"\nStopped.{hint if command and command.is_resumable else ''}", file=sys.stderr)
        signal_number = signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT
        sys.exit(_SIGNAL_EXIT_CODE_BASE + signal_number)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
