"""Getting a reply that is intact and reaches its end, with as little room as that takes."""

import re
from dataclasses import replace

from orchestrator.config.ready import Budget
from orchestrator.readiness.evidence import Evidence
from orchestrator.readiness.fault import Fault
from orchestrator.readiness.reading import (
    garbage,
    starved,
    thoughts_loop,
    thoughts_stutter,
    transport_fault,
    unparsable_garbage,
    whitespace_runaway,
)
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.routes import CHAT
from orchestrator.readiness.run import Query
from orchestrator.readiness.transcript import exchange_of

GROWTH, ROOMY = 16, 512
_STUCK = "The thoughts go round in circles, so check the server's sampling against the model card."
_TOO_LONG = re.compile(r"context|max_(?:completion_|new_)?tokens|max_model_len", re.IGNORECASE)
_CONTEXT = re.compile(r"(?:context (?:length|size)|allowed length|max_model_len)\D{0,20}(\d{3,9})\b", re.IGNORECASE)


def _room(request: Query, context: int) -> int:
    # Four characters a token is typical of English; the margin covers the template and any tools.
    sent = str(request.conversation or request.question.text)
    return max(context - len(sent) // 4 - 64, 16)


def _most(probe: Evidence, request: Query) -> int:
    return min(probe.run.budget.most, request.most_tokens, _room(request, probe.run.server.context or 10**9))


def _is_unseen(probe: Evidence, request: Query) -> bool:
    """Nothing shows that a whole reply has gone wrong until its end, so it gets only what streams have needed."""
    return probe.run.dialect.stream and not request.stream


def first_budget(probe: Evidence, request: Query) -> int:
    run, start = probe.run, probe.run.budget.start
    if _is_unseen(probe, request):
        start = min(start, max(Budget.parse(run.expected.budget).start, 2 * run.longest_reply))
    return min(request.max_tokens or start, _most(probe, request))


def finished(probe: Evidence, request: Query) -> Reply:
    """A reply that reached its end. When the budget runs out, change one thing at a time."""
    first, most = replace(request, max_tokens=first_budget(probe, request)), _most(probe, request)
    arms = [_delivered(probe, first)]
    if _is_unseen(probe, request) and starved(request, arms[0], roomy=arms[0].budget >= ROOMY):
        needed = finished(probe, replace(request, stream=True)).tokens
        most = min(most, max(ROOMY, 2 * needed))
        arms.append(_delivered(probe, replace(request, max_tokens=most)))
    while starved(request, last := arms[-1], roomy=last.budget >= ROOMY):
        capped = last.finish_reason == "length" and (last.completion_tokens or last.budget) < 0.9 * last.budget
        if last.budget >= most or capped or (len(arms) > 1 and last.budget <= arms[-2].budget):
            break
        arms.append(_delivered(probe, replace(request, max_tokens=min(last.budget * GROWTH, most))))
    answered = not starved(request, last, roomy=True)
    if answered and (len(arms) == 1 or not any(arm.thought or starved(request, arm, roomy=True) for arm in arms)):
        return last
    return _exhausted(probe, first, arms, answered=answered)


def _exhausted(probe: Evidence, first: Query, arms: list[Reply], *, answered: bool) -> Reply:
    run, last = probe.run, arms[-1]
    longest = max(reversed(arms), key=lambda arm: arm.tokens)
    loops, stutters = (not answered and all(map(test, arms)) for test in (thoughts_loop, thoughts_stutter))
    confirmed = len(arms) > 1 or last.budget >= ROOMY
    if not (answered or loops or last.thought or last.spoke) and last.budget >= ROOMY:
        raise Fault("reasoning_dropped", f"{last.tokens} tokens were generated, and none came back.", last)
    spent = f"Ran out of tokens before answering, at {arms[0].tokens}"
    helps = ""
    if first.thinking is not False and run.can_switch and first.route is CHAT:
        arms.append(off := probe.send(replace(first, thinking=False)))
        helps = " Thinking off gave an answer." if off.spoke and not (off.failure or off.ran_out) else ""
    probe.arms = probe.arms or tuple(exchange_of(arm, run.redact) for arm in arms)
    # Garbage costs a reload, so it takes two of: a stutter, a loop that more room confirms, no other way to answer.
    if loops and stutters + confirmed + (not helps) >= 2:
        raise Fault("garbage_output", "The thoughts go round in circles", last, (last.reasoning or last.content)[-200:])
    if not answered:
        more = f" and at {last.tokens}" if last is not arms[0] else ""
        more += ", where the server stopped it" if last.tokens < 0.9 * last.budget else ""
        fix = _STUCK if loops and confirmed else ""
        raise Fault("budget_exhausted", f"{spent}{more}, so there is no verdict.{helps}", last, fix=fix)
    run.budget = run.budget._replace(start=max(run.budget.start, last.budget))
    # Each try is sampled afresh, so the one that answered can be shorter than one that ran out.
    needed = "it needed" if longest is last else "another try needed only"
    fix = f"Have clients allow well over {longest.tokens} tokens, or turn thinking off."
    if longest is not last and thoughts_loop(longest):
        fix = _STUCK
    probe.note(Fault("budget_exhausted", f"{spent}; {needed} {last.tokens}.{helps}", arms[0], fix=fix), "info")
    return last


def _delivered(probe: Evidence, request: Query) -> Reply:
    """A reply that arrived intact and is text."""
    reply = probe.send(request)
    while reply.status in (400, 422) and _TOO_LONG.search(reply.error) and reply.budget > 32:
        context = int(named[1]) if (named := _CONTEXT.search(reply.error)) else None
        probe.run.server.context = probe.run.server.context or context
        room = _room(request, context) if context else 0
        fits = room if 32 < room < reply.budget else reply.budget // 2
        reply = probe.send(request := replace(request, max_tokens=fits))
    fault = unparsable_garbage(request.question, reply) or transport_fault(reply)
    if (
        fault
        and fault.code == "server_error"
        and (request.conversation or not probe.run.hiccups)
        and reply.pieces <= reply.budget
    ):
        reply = probe.send(request)
        if reply.failure == "unreachable":
            fault.message = f"The server died on this request. {fault.message}"
            raise fault
        if not reply.failure:
            probe.run.hiccups += 1
            probe.note_escaped(fault)
    fault = unparsable_garbage(request.question, reply) or transport_fault(reply) or request.voided_by(request, reply)
    if fault := fault or whitespace_runaway(request, reply) or garbage(request.question, reply):
        raise fault
    return reply
