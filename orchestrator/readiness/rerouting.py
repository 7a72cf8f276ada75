"""Text in the wrong field: confirming that once, and putting it back so that the reply can still be judged."""

from dataclasses import replace

from orchestrator.readiness.evidence import Evidence
from orchestrator.readiness.expectations import keeps_thoughts_inline
from orchestrator.readiness.fault import Fault
from orchestrator.readiness.finishing import finished
from orchestrator.readiness.ledger import Misrouting
from orchestrator.readiness.markers import TOOL_MARKUP, split_thoughts
from orchestrator.readiness.reading import misrouting, rerouted
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.routes import CHAT
from orchestrator.readiness.run import Query


def _case(request: Query) -> str:
    thinking = "" if request.thinking is None else f" with thinking {'on' if request.thinking else 'off'}"
    schema = " under a schema" if "response_format" in request.extra else ""
    return f"{'streamed' if request.stream else 'whole'} replies{thinking}{schema}"


def _can_undo(request: Query, reply: Reply) -> bool:
    """Whether a misrouted reply still holds something to judge."""
    # A grammar waits for the end of thought, so text that never got there says nothing about the schema.
    return reply.spoke or (reply.thought and "response_format" not in request.extra)


def routed(probe: Evidence, request: Query) -> Reply:
    """A finished reply with its text in the right fields; any other routing is noted and undone."""
    reply = finished(probe, request)
    fault = misrouting(probe.run, request, reply)
    if fault is None:
        if reply.thought and reply.reasoning_tokens == 0:
            message = f"{len(reply.reasoning)} characters of reasoning came back, with `reasoning_tokens: 0`."
            probe.note(Fault("reasoning_tokens_unreported", message, reply), "warning")
        return reply
    unanswered = fault.code in ("answer_in_reasoning", "reasoning_unfinished")
    in_a_call = request.conversation and request.conversation.tools and TOOL_MARKUP.search(reply.reasoning)
    if unanswered and ("tools" in request.extra or in_a_call):  # The call may be what is in there.
        return rerouted(reply, "answer_in_reasoning")
    if fault.code == "reasoning_unfinished":
        raise fault
    if fault.code == "reasoning_leaked" and _inline(probe, reply):
        return rerouted(reply, fault.code)
    ledger, seen = probe.run.ledger, Misrouting(fault.code, request.thinking, request.stream)
    ledger.cases += [_case(request)] * (fault.code == "answer_in_reasoning")
    if seen not in ledger.misrouted or not _can_undo(request, reply):
        return _confirmed(probe, request, reply, fault)
    known, reported = ledger.misrouted[seen]
    if probe.required and not reported:
        _note_routing(probe, request, known)
    probe.faults.append(known)
    return rerouted(reply, fault.code)


def _confirmed(probe: Evidence, request: Query, reply: Reply, fault: Fault) -> Reply:
    """Ask again, and by the other path, before naming a routing fault."""
    run, code = probe.run, fault.code
    again = _with_raw_tokens(probe, request)
    repeated = misrouting(run, request, again)
    # Markers are proof at first sight: a model that decides for itself may not think the second time.
    # Not so once the parser has taken a thought out, since the model may then have closed it twice.
    unmarked = split_thoughts(reply.content)[1] == reply.content
    if repeated is None and (unmarked or reply.thought):
        fault.may_be_the_model |= not unmarked
        probe.note_escaped(fault)
        return again
    if repeated and repeated.code == fault.code:
        fault = repeated
    other = _other_path(probe, request, fault)
    # A model may slip twice running, and then not on the other path. An agent's many requests would meet that.
    may_be_chance = other and request.conversation and fault.may_be_the_model
    if may_be_chance and not misrouting(run, request, again := finished(probe, request)):
        probe.note_escaped(fault)
        return again
    if other and (request.stream or fault.code == "wrong_answer"):
        bad, good = ("streamed", "whole") if request.stream else ("whole", "streamed")
        fault.code = "stream_mismatch"
        fault.message = f"The {good} reply is sound and the {bad} one is not. {fault.message}"
    elif other:
        # The whole reply is the reference, so its fault keeps its own name and its own fix.
        probe.note(Fault("stream_mismatch", "Streamed replies are sound, and only whole ones are not.", reply), "info")
    elif not _can_undo(request, reply):
        raise fault
    if request.thinking is not None:
        fault.message = f"With thinking {'on' if request.thinking else 'off'}: {fault.message}"
    # Another route's fault may be that route's alone.
    for stream in ([request.stream] if other else [True, False]) if request.route is CHAT else []:
        run.ledger.misrouted[Misrouting(code, request.thinking, stream)] = fault, probe.required
    _note_routing(probe, request, fault)
    return other or rerouted(reply, fault.code)


def _with_raw_tokens(probe: Evidence, request: Query) -> Reply:
    """Ask for what was generated before any parser saw it, where the engine offers that."""
    if request.route is CHAT and (asks := probe.run.server.api.raw_tokens_field):
        try:
            return finished(probe, replace(request, extra={**request.extra, asks: True}))
        except Fault as fault:
            if fault.code != "request_rejected":
                raise
    return finished(probe, request)


def _inline(probe: Evidence, reply: Reply) -> bool:
    if probe.run.expected.inline_reasoning is not None:
        return probe.run.expected.inline_reasoning
    # A parser that returns the same thoughts in both fields has understood them, and was told to keep them.
    in_both = reply.thought and reply.reasoning.strip() in reply.content
    opener = probe.run.family.inline_opener
    restored = bool(opener) and reply.content.lstrip().startswith(opener)
    return in_both or restored or keeps_thoughts_inline(probe.run.server.reasoning_parser or "")


def _other_path(probe: Evidence, request: Query, fault: Fault) -> Reply | None:
    """The whole reply to a streamed request, or the reverse, if that one is free of the fault."""
    if not probe.run.dialect.stream:
        return None
    other = finished(probe, replace(request, stream=not request.stream))
    lost_thoughts = fault.code in ("reasoning_leaked", "reasoning_dropped") and not other.thought
    return None if lost_thoughts or misrouting(probe.run, request, other) else other


def _note_routing(probe: Evidence, request: Query, fault: Fault) -> None:
    if request.thinking is None:
        return probe.note(fault)
    asked_for = probe.run.expected.requires("switch") or (bool(request.extra) and probe.required)
    return probe.note(fault, "error" if asked_for else "warning")
