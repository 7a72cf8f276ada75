"""What a route is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.readiness.conversation import Conversation
from orchestrator.readiness.reply import Reply


class Reader(ABC):
    """Fills in one reply. It objects only to what breaks a real client: engines bend the grammars in harmless ways."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.ended = False
        """The stream's last event has come."""

    @abstractmethod
    def whole(self, document: Any) -> bool:
        """Says whether this is the route's kind of reply."""

    @abstractmethod
    def event(self, name: str, document: Any) -> None: ...

    @abstractmethod
    def close(self, *, done: bool) -> None:
        """The stream is over, with or without `[DONE]`, and the last event has not come."""

    def breach(self, what: str) -> None:
        self.reply.fail("broken", f"The stream breaks its route's grammar: {what}.")


@dataclass(frozen=True, eq=False)
class Route:
    capability: str
    """Its name in `require`, and its probe's."""
    path: str
    reply_name: str
    body: Callable[[Conversation], dict[str, Any]]
    reader: Callable[[Reply], Reader]
    budget_key: str = "max_tokens"
    headers: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.path.partition("?")[0]
