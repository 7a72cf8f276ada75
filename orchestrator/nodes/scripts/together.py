"""Runs several of the other scripts at once, in one round trip and one interpreter."""

from __future__ import annotations

import threading
from typing import Any


def main(calls: list[list[Any]]) -> list[Any]:
    """Each call is a script's text and its arguments."""
    outcomes: list[Any] = [None] * len(calls)

    def run(index: int, script: str, arguments: dict[str, Any]) -> None:
        scope: dict[str, Any] = {}
        try:
            exec(script, scope)
            outcomes[index] = scope["main"](**arguments)
        except Exception as error:  # noqa: BLE001 - raised again in the main thread.
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=(index, *call)) for index, call in enumerate(calls)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes
