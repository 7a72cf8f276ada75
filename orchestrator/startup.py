"""What the tool's own processes do first, to start sooner. A program that imports the package is left alone."""

import gc
import sys


def hurry() -> None:
    # Imports make many objects and no garbage, and would set off a collection every 700.
    gc.set_threshold(50_000)
    # httpx loads its own command line if it can, with click, Rich and Pygments: a third of the runner's start.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
