"""Runs another script for as long as the head listens, and tells the head how far it is.

The script's `main` gets a `report` to keep up to date. Its `abandon`, if it has one, runs when the head goes away.
"""

from __future__ import annotations

import json
import os
import select
import sys
import threading
from typing import Any

TAG = "orchestrate-job:"


def main(script: str, arguments: dict[str, Any]) -> None:
    scope: dict[str, Any] = {"__name__": "job"}
    exec(script, scope)
    report: dict[str, Any] = {}

    def work() -> None:
        try:
            report["result"] = scope["main"](report, **arguments)
        except Exception as error:  # noqa: BLE001 - the head words it for the user.
            report["hung_up"] = type(error) is ConnectionError
            report["error"] = str(error) or type(error).__name__

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        while not select.select([sys.stdin], [], [], 0)[0]:
            worker.join(0.25)
            running = worker.is_alive()
            print(f"\n{TAG}{json.dumps(dict(report))}", flush=True)
            if not running:
                break
    finally:
        scope.get("abandon", lambda: None)()
        os._exit(0)
