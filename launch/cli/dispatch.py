"""The `ugnn` command."""

import gc
import importlib
import os
import sys
from importlib.metadata import version
from types import ModuleType

from launch.cli.usage import COMMANDS, help_for, overview


def main(argv: list[str] | None = None) -> None:
    """Prints help or runs a command. `argv` defaults to the process's arguments."""
    words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    command, *arguments = [word for word in words if word not in ("-h", "--help", "help")] or [""]
    wants_help = len(words) > 1 + len(arguments)
    if not command:
        print(overview())
    elif command == "--version":
        print(version("unified-gnn"))
    elif command not in COMMANDS:
        sys.exit(f"error: unknown command {command!r}; choose from {', '.join(COMMANDS)}")
    elif wants_help:
        print(help_for(command))
    else:
        commands = _import_commands(command)
        # A lone build has no use for a process group, and so opens no port.
        is_lone_build = command == "partition" and os.environ.get("WORLD_SIZE", "1") == "1"
        run = commands.run_on_ranks if COMMANDS[command].on_ranks and not is_lone_build else commands.run_alone
        try:
            run(command, arguments)
        except KeyboardInterrupt:
            os._exit(130)


def _import_commands(command: str) -> ModuleType:
    """Imports torch and the command's job, which takes seconds, and so is left until a command is to be run.

    The imports make many objects that live as long as the process. The garbage collector is kept from visiting them,
    now and later, which saves about a second.
    """
    gc.disable()
    try:
        commands = importlib.import_module("launch.cli.commands")
        commands.import_job(command)
        return commands
    finally:
        gc.freeze()
        gc.enable()
