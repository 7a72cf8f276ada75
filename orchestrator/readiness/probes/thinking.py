"""Thinking by default, on and off are three questions; a cap on it is a fourth."""

from orchestrator.readiness.fault import Fault
from orchestrator.readiness.markers import ends_in_thought
from orchestrator.readiness.probe import Probe, any_answer
from orchestrator.readiness.reading import UNSEEN_TOKENS
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.run import Query

# Small enough that any thought runs into it.
TEST_CAP = 8


def _contrary(probe: Probe, thinking: bool | None, wanted: bool) -> Reply | None:
    """A reply that thinks when it should not, or the reverse, if every known question gets one."""
    run = probe.run
    for question in run.known:
        reply = run.answers.get((question, thinking)) or probe.ask(Query(question, thinking), any_answer)
        if reply.thought == wanted:
            return None
    return reply


def _prompt_evidence(probe: Probe, reply: Reply) -> str:
    prompt = probe.run.server.rendered(reply.request or {})
    return f" The rendered prompt ends {'inside' if ends_in_thought(prompt) else 'outside'} thought." if prompt else ""


def default(probe: Probe) -> str:
    run, expected = probe.run, probe.run.expected.thinking
    question = run.known[0]
    reply = run.answers.get((question, None)) or probe.ask(Query(question))
    if expected and (contrary := _contrary(probe, None, expected == "on")):
        does = "thinks" if contrary.thought else "does not think"
        message = f"Thinking should be {expected} by default, but a bare request {does}."
        if run.can_switch:
            works = not _contrary(probe, expected == "on", expected == "on")
            message += f" Asking for thinking {expected} {'works' if works else 'does not help either'}."
        probe.note(Fault("thinking_default_wrong", message + _prompt_evidence(probe, contrary), contrary))
    return "A bare request thinks, and answers." if reply.thought else "A bare request answers without thinking."


def switch(probe: Probe) -> str:
    run = probe.run
    if not run.dialect.switch:
        if probe.required:
            raise Fault("request_rejected", "The server rejects `chat_template_kwargs`, which carries the switch.")
        return "The server takes no `chat_template_kwargs`, so there is no switch."
    if not run.can_switch:
        return "This family always thinks, so there is no switch."
    on = probe.ask(Query(run.known[0], thinking=True), any_answer)
    if reply := _contrary(probe, False, wanted=False):
        fault = Fault("thinking_switch_ignored", "The model still thinks with thinking off.", reply)
    elif on.thought:
        return "Thinking turns on and off on request."
    elif not (probe.required or run.thinks(None)):
        return "The model does not think, even when asked to."
    elif reply := _contrary(probe, True, wanted=True):
        fault = Fault("thinking_switch_ignored", "The model does not think with thinking on.", reply)
    else:
        return "Thinking turns on and off on request."
    prompts = {run.server.rendered(run.body(Query(run.known[0], setting))) for setting in (True, False)}
    if len(prompts) == 1 and "" not in prompts:
        fault.message += " The rendered prompt ends the same way for on and off."
    raise fault


def _thinking_tokens(reply: Reply) -> int:
    share = len(reply.reasoning) / max(1, len(reply.reasoning) + len(reply.content))
    return reply.reasoning_tokens or round((reply.completion_tokens or 0) * share) or len(reply.reasoning) // 4


def cap(probe: Probe) -> str:
    run, expected = probe.run, probe.run.expected
    limit = expected.server_reasoning_budget or TEST_CAP
    allowed = 1.1 * limit + UNSEEN_TOKENS
    extra = {} if expected.server_reasoning_budget else run.server.api.cap(limit)

    def within_cap(request: Query, reply: Reply) -> Fault | None:
        if (spent := _thinking_tokens(reply)) <= allowed:
            return None
        return Fault("reasoning_budget_ignored", f"With a cap of {limit}, the model thought for {spent} tokens.", reply)

    reply = probe.ask(Query(run.known[0], thinking=True, extra=extra), within_cap, attempts=2)
    summary = f"With a cap of {limit}, the model thought for {_thinking_tokens(reply)} tokens."
    free = run.answers.get((run.known[0], True), reply)
    return summary if _thinking_tokens(free) > allowed else f"{summary} It thinks too briefly to show the cap at work."
