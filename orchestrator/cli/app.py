"""The list of commands."""

from typing import Annotated

import typer

from orchestrator import __version__
from orchestrator.cli.probe import probe
from orchestrator.cli import files
from orchestrator.cli.explain import explain
from orchestrator.cli.init import init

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


app.command()(files.validate)
app.command("list")(files.list_recipes)
app.command("import")(files.import_recipe)
app.command()(files.schema)
app.command()(explain)
app.command()(probe)
app.command()(init)
