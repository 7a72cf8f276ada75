"""Arguments, exit codes and the terminal. Everything else is imported only by the command that needs it."""

import io
import sys

from orchestrator.startup import hurry


def main() -> None:
    hurry()
    from orchestrator.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's output is not bound by the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="orchestrate")
