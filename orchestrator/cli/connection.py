"""Getting to the head, and through it to the workers."""

import getpass
import hashlib
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from orchestrator.cli.output import note
from orchestrator.config.load import load_inventory
from orchestrator.errors import Refusal
from orchestrator.records.report import Trigger
from orchestrator.records.store import Request
from orchestrator.remote.head import Head, connect

Answer = TypeVar("Answer")
ACCESS_CODES = ("ssh_denied", "host_key_unknown", "host_key_changed")


@contextmanager
def at_head(inventory: str | None) -> Iterator[Head]:
    with connect(load_inventory(inventory), note) as head:
        yield head


def with_workers(head: Head, call: Callable[[], Answer]) -> Answer:
    head.ensure_workers()
    try:
        return call()
    except Refusal as refusal:
        if refusal.code not in ACCESS_CODES:
            raise
    head.ensure_workers(again=True)
    return call()


def whoami() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):
        return socket.gethostname()


def sender() -> str:
    return f"{whoami()}:{hashlib.sha256(bytes(Path.home())).hexdigest()[:8]}"


def new_request(trigger: Trigger, **options: object) -> Request:
    return Request.model_validate(
        {"trigger": trigger, "user": whoami(), "sender": sender(), "started": datetime.now(UTC), **options}
    )
