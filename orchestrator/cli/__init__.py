"""Arguments, exit codes and the terminal. Everything else is imported only by the command that needs it."""


def main() -> None:
    from orchestrator.cli.app import app

    app(prog_name="orchestrate")
