"""What every command has in common: its options, its output streams and how it fails."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.errors import Exit, OrchestrateError
from orchestrator.text import printable

if TYPE_CHECKING:
    from rich.console import Console


def _recipe_names(incomplete: str) -> list[str]:
    from orchestrator.config.lookup import recipe_names

    return [name for name in recipe_names() if name.startswith(incomplete)]


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Yes = Annotated[bool, typer.Option("-y", "--yes", help="Do not ask.")]
Alongside = Annotated[bool, typer.Option("--alongside", help="Leave what runs on the GPUs, and fit in beside it.")]
InventoryOption = Annotated[
    str | None,
    typer.Option(
        "-i", "--inventory", envvar="ORCHESTRATE_INVENTORY", metavar="NAME|PATH", help="A lone inventory needs no flag."
    ),
]
_RECIPE = typer.Argument(metavar="RECIPE", help="A recipe's name or path.", autocompletion=_recipe_names)
RecipeArgument = Annotated[str, _RECIPE]
OptionalRecipe = Annotated[str | None, _RECIPE]
RecipeArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE]...", help="Names or paths.", autocompletion=_recipe_names)
]
Deployment = Annotated[
    str | None, typer.Argument(help="The deployment, where more than one runs.", autocompletion=_recipe_names)
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in args.max-model-len=8192.")
]


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    # Markup stays off so that users' text is text; a pipe gets whole lines, so that grep finds them.
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 10_000)


def say(text: str) -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Progress and asides go to stderr, which leaves stdout to the result."""
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


@contextmanager
def failing_cleanly(as_json: bool = False) -> Iterator[None]:
    """Wraps a command's body, turning its errors into a message and an exit code."""
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(Exit.INTERRUPTED) from None
    except BrokenPipeError:
        raise
    except (OrchestrateError, OSError) as raised:
        error = raised if isinstance(raised, OrchestrateError) else OrchestrateError(str(raised), code="os_error")
        note(f"error: {error.message}" + (f"\nfix: {error.fix}" if error.fix else ""))
        if as_json:
            from orchestrator.findings import Finding

            verdict = "refused" if error.exit_code == Exit.REFUSED else "failed"
            print_json({"format": 1, "verdict": verdict, "findings": [Finding.from_error(error).model_dump()]})
        raise typer.Exit(error.exit_code) from None
