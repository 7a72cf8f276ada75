"""The routes that clients generate on. Each says a conversation as its client does, and reads into one `Reply`."""

from orchestrator.readiness.routes.base import Route
from orchestrator.readiness.routes.chat import CHAT
from orchestrator.readiness.routes.messages import MESSAGES
from orchestrator.readiness.routes.responses import RESPONSES

ROUTES = (CHAT, MESSAGES, RESPONSES)
__all__ = ["CHAT", "MESSAGES", "RESPONSES", "ROUTES", "Route", "route_at"]


def route_at(path: str) -> Route:
    """Any other path is read as chat completions are."""
    return next((route for route in ROUTES if route.path == path), CHAT)
