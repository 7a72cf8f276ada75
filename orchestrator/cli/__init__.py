"""Arguments, exit codes and the terminal. `app` lists the commands, and loads only the one that runs."""

import io
import sys

from orchestrator.startup import hurry


def main() -> None:
    hurry()
    from orchestrator.cli.app import app  # After `hurry`, which makes imports quicker.

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's output is not bound by the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="orchestrate")
