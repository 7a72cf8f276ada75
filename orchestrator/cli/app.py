"""The list of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from orchestrator import __version__
from orchestrator.cli import deploy, files, preview, records, running
from orchestrator.cli.autostart import autostart
from orchestrator.cli.explain import explain
from orchestrator.cli.init import init
from orchestrator.cli.probe import probe
from orchestrator.cli.uninstall import uninstall

app = typer.Typer(
    no_args_is_help=True,
    # Plain help starts several times faster than Rich's, and suits pipes and narrow terminals.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"orchestrate {__version__}")
        raise typer.Exit


@app.callback()
def orchestrate(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Deploy LLM servers across NVIDIA DGX Sparks, and prove that they work.

    Example: orchestrate up qwen35-122b
    """


_COMMANDS: tuple[Callable[..., None], ...] = (
    *(init, deploy.up, preview.plan, files.validate, files.list_recipes),
    *(running.status, running.logs, running.down, deploy.attach, deploy.cancel, deploy.rollback, deploy.check, probe),
    *(records.history, records.report, records.diff, preview.doctor, preview.pull, explain),
    *(files.import_recipe, files.schema, autostart, uninstall),
)
for command in _COMMANDS:
    app.command(command.__name__.partition("_")[0])(command)
