"""Copies from one node to another, over the interconnect."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.errors import OrchestrateError, Refusal
from orchestrator.planning.context import Context
from orchestrator.staging.tasks import HungUp, Meter, NodeTask, TaskFailed


def copy(context: Context, name: str, source: str, target: str, items: Sequence[Mapping[str, Any]]) -> None:
    """`items` are as `scripts/transfer.py` takes them. Where the link does not lead there, the head uses SSH."""
    inventory = context.spec.inventory
    address = next(node.interconnect for node in inventory.nodes if node.name == target)
    linked = address is not None and context.facts[target].interface_with(address) is not None
    host = address if address and linked else "127.0.0.1"
    shared: dict[str, Any] = {"token": secrets.token_hex(16), "items": items}
    total = sum(item["size"] for item in items)

    def send(host: str, port: int, route: str = "") -> bool:
        meter = Meter(context.emit, f"{name} from {source}{route}", target, total)
        with NodeTask(context.cluster[source], "transfer", end="send", host=host, port=port, **shared) as sender:
            if reached := bool(sender.wait(progress=meter)):
                meter(total)
        return reached

    try:
        with NodeTask(context.cluster[target], "transfer", end="receive", host=host, **shared) as receiver:
            port = receiver.wait("port")
            try:
                reached = linked and send(host, port)
                if not reached and source == inventory.head.name:
                    with context.cluster[target].reach(host, port) as near:
                        reached = send(*near, route=", over SSH")
            except TaskFailed as failure:
                raise _cause(receiver, failure) from None
            if not reached:
                raise TaskFailed(f"{target} cannot be reached at an `interconnect` address", node=source)
            receiver.wait()
    except OrchestrateError as error:
        where = f"{error.node}: " if isinstance(error, TaskFailed) else ""
        message = f"Copying {name} from {source} to {target} failed. {where}{error.message}."
        fix = "Mend that and run the command again; a copy of weights goes on where it stopped."
        raise Refusal(message, fix, code="copy_failed", node=target) from None


def _cause(receiver: NodeTask, senders: TaskFailed) -> TaskFailed:
    """A receiver that fails, as on a full disk, only hangs up on the sender."""
    patience = iter(range(8))

    def give_up(_: int) -> None:
        if next(patience, None) is None:
            raise senders

    try:
        receiver.wait(progress=give_up)
    except TaskFailed as receivers:
        return senders if isinstance(receivers, HungUp) else receivers
    return senders
