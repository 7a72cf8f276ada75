"""Which clients can use a server, from what the probes met on each one's own path."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.readiness.agents.script import NOTED
from orchestrator.readiness.fault import NO_VERDICT, Fault
from orchestrator.readiness.probe import Probe
from orchestrator.readiness.reply import dig
from orchestrator.readiness.routes import CHAT, MESSAGES, RESPONSES, Route
from orchestrator.results import Standing

_EVERY_CLIENT = ("identity", "answers", "concurrent", "survival")
_CHAT = ("thinking", "stream")
# These leave every reply usable.
_HARMLESS = (*NO_VERDICT, "reasoning_tokens_unreported", "thinking_default_wrong", "thinking_switch_ignored")
_NOT_ABOUT_TOOLS = ("garbage_output", "text_corrupted", "context_lost")


class _Client(NamedTuple):
    route: Route
    needs: tuple[str, ...]
    least_context: int = 0
    """A little under the size of its first prompt."""


_CLIENTS = {
    "openai": _Client(CHAT, _CHAT),
    "opencode": _Client(CHAT, (*_CHAT, "tools", CHAT.capability), 6_000),
    "codex": _Client(RESPONSES, (RESPONSES.capability,), 8_000),
    "claude-code": _Client(MESSAGES, (MESSAGES.capability,), 16_000),
}


def _breaks(name: str, client: _Client, probe: Probe, fault: Fault) -> bool:
    sent = fault.reply.request if fault.reply else None
    if fault.code in _HARMLESS or (fault.code == "wrong_answer" and probe.outcome != "failed"):
        return False
    if probe.name in _EVERY_CLIENT and probe.fault is fault:
        return True
    if probe.name.removesuffix("_long") == client.route.capability:
        if name == "openai":
            return fault.code in _NOT_ABOUT_TOOLS
        # opencode sends one system message.
        return not (name == "opencode" and fault.cause == NOTED.shape)
    if probe.name == "tools" and client.route is not CHAT:
        # All routes share the template and the parser, which is why a deployment's others were then not tried.
        expected = probe.run.expected
        skipped = expected.of_a_deployment and not expected.requires(client.route.capability)
        return skipped and fault is probe.fault and not fault.message.startswith("Only when")
    if client.route is not CHAT or probe.name not in (*_EVERY_CLIENT, *client.needs):
        return False
    if probe.name == "tools" or not probe.run.dialect.stream:
        return True
    # No client sends the switch unasked, and opencode always streams.
    return not dig(sent, "chat_template_kwargs") and (name == "openai" or not sent or bool(dig(sent, "stream")))


def _standing(name: str, client: _Client, probes: Sequence[Probe], context: int | None) -> Standing:
    faults = [fault for probe in probes for fault in probe.faults if _breaks(name, client, probe, fault)]
    if faults:
        codes = tuple(dict.fromkeys(fault.code for fault in faults))
        return Standing(
            status="broken", codes=codes, reason=next(p for p in probes if faults[0] in p.faults).said(faults[0])
        )
    ended = {probe.name: probe for probe in probes if probe.outcome in ("passed", "failed")}
    if untried := [need for need in ("answers", *client.needs) if need not in ended]:
        known = next((probe for probe in probes if probe.name == untried[0]), None)
        codes = (known.fault.code,) if known and known.fault else ()
        reason = known.summary if known else f"The `{untried[0]}` probe was not required."
        return Standing(status="untested", codes=codes, reason=reason)
    if context and context < client.least_context:
        reason = f"The server's context of {context} tokens is too small for its first prompt."
        return Standing(status="broken", codes=("context_lost",), reason=reason)
    return Standing(status="works", reason=f"The probes found nothing in its way on {client.route}.")


def standings(probes: Sequence[Probe], context: int | None) -> dict[str, Standing]:
    """Empty for a model that does not chat."""
    if not any(probe.name == "answers" for probe in probes):
        return {}
    return {name: _standing(name, client, probes, context) for name, client in _CLIENTS.items()}
