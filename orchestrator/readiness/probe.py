"""Asking until the answer can be trusted: with enough room, again after a miss, and by the other path."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from orchestrator.config.ready import Budget
from orchestrator.findings import Finding, Seen, Severity
from orchestrator.readiness.advice import finding_for, message_of
from orchestrator.readiness.expectations import keeps_thoughts_inline
from orchestrator.readiness.fault import EMPTY, NO_VERDICT, Fault, Skipped
from orchestrator.readiness.ledger import Misrouting
from orchestrator.readiness.markers import TOOL_MARKUP, split_thoughts
from orchestrator.readiness.reading import (
    garbage,
    misrouting,
    rerouted,
    starved,
    thoughts_loop,
    thoughts_stutter,
    transport_fault,
    unparsable_garbage,
    whitespace_runaway,
)
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.routes import CHAT, ROUTES
from orchestrator.readiness.run import ProbeRun, Query
from orchestrator.readiness.transcript import exchange_of
from orchestrator.results import Exchange, ProbeResult

Judge = Callable[[Query, Reply], Fault | None]
ATTEMPTS, GROWTH, ROOMY = 3, 16, 512
# A model chooses afresh each time whether to think and for how long, so these take several replies to show.
_NOT_SHOWN_BY_ONE = (
    "wrong_answer",
    "tool_call_missing",
    "stream_mismatch",
    "schema_suppresses_reasoning",
    "reasoning_budget_ignored",
    *NO_VERDICT,
)
_NO_FAULT = (*NO_VERDICT, "reasoning_tokens_unreported", "thinking_default_wrong")
_AGENT_PROBES = tuple(route.capability for route in ROUTES)
_STUCK = "The thoughts go round in circles, so check the server's sampling against the model card."
_TOO_LONG = re.compile(r"context|max_(?:completion_|new_)?tokens|max_model_len", re.IGNORECASE)
_CONTEXT = re.compile(r"(?:context (?:length|size)|allowed length|max_model_len)\D{0,20}(\d{3,9})\b", re.IGNORECASE)


def right_answer(request: Query, reply: Reply) -> Fault | None:
    question = request.question
    if question.answered_in(reply.content):
        return None
    return Fault(
        "wrong_answer", f'"{question.text[-120:]}" should get {question.answers[0]}, and got', reply, reply.content
    )


def any_answer(request: Query, reply: Reply) -> None:
    return None


def _room(request: Query, context: int) -> int:
    # Four characters a token is typical of English; the margin covers the template and any tools.
    sent = str(request.conversation or request.question.text)
    return max(context - len(sent) // 4 - 64, 16)


def _case(request: Query) -> str:
    thinking = "" if request.thinking is None else f" with thinking {'on' if request.thinking else 'off'}"
    schema = " under a schema" if "response_format" in request.extra else ""
    return f"{'streamed' if request.stream else 'whole'} replies{thinking}{schema}"


def _can_undo(request: Query, reply: Reply) -> bool:
    """Whether a misrouted reply still holds something to judge."""
    # A grammar waits for the end of thought, so text that never got there says nothing about the schema.
    return reply.spoke or (reply.thought and "response_format" not in request.extra)


class Probe:
    """One named check, with everything that it sent and found."""

    def __init__(self, run: ProbeRun, name: str, *, required: bool = True) -> None:
        self.run, self.name, self.required = run, name, required
        self.outcome: Literal["passed", "failed", "inconclusive", "skipped"] = "skipped"
        self.summary = "An earlier probe did not pass."
        self.fault: Fault | None = None
        self.findings: list[Finding] = []
        self.faults: list[Fault] = []
        """What stands in a client's way, whether or not this probe is the one to report it."""
        self.exchanges: list[Exchange] = []
        self.arms: tuple[Exchange, ...] = ()

    def carry_out(self, check: Callable[["Probe"], str]) -> bool:
        """Run the check, which returns its summary or raises a fault. Says whether it reached its end."""
        try:
            self.summary, self.outcome, self.fault = check(self), "passed", None
        except Skipped as reason:
            self.summary = str(reason)
        except Fault as fault:
            self.fault = fault
            self.note(fault, "warning" if fault.code in NO_VERDICT else None)
            self.summary = self.findings[-1].message
            self.outcome = "inconclusive" if fault.code in NO_VERDICT else "failed"
        grave = ("error", "warning") if self.name in _AGENT_PROBES and not self.required else ("error",)
        if errors := [one for one in self.findings if one.severity in grave and one.code not in _NO_FAULT]:
            self.summary, self.outcome = errors[0].message, "failed"
        return self.fault is None

    def result(self) -> ProbeResult:
        return ProbeResult(
            name=self.name,
            outcome=self.outcome,
            required=self.required,
            summary=self.summary,
            exchanges=tuple(self.exchanges),
            arms=self.arms,
        )

    def note(self, fault: Fault, severity: Severity | None = None, about: str = "", seen: Seen | None = None) -> None:
        severity = severity or ("error" if self.required else "warning")
        finding = finding_for(self.run, fault, severity, about or self.name).model_copy(update={"seen": seen})
        self.findings.append(finding)
        self.faults += [fault] * (severity != "info")
        self.run.ledger.causes[finding] = fault.cause

    def note_passing(self, misses: Sequence[Fault]) -> None:
        """Faults that another try was free of. An agent makes hundreds of requests, and would meet them."""
        by_code = {miss.code: miss for miss in sorted(misses, key=lambda miss: not miss.may_be_the_model)}
        for_agents = self.run.expected.requires("agents") or self.name.startswith(_AGENT_PROBES)
        for code, miss in by_code.items():
            if code in _NOT_SHOWN_BY_ONE and not (for_agents and miss.cause == EMPTY):
                continue
            severity: Severity = "warning" if code in ("server_error", "whitespace_runaway") else "info"
            if for_agents and not miss.may_be_the_model:
                severity = "error" if self.required else "warning"
            miss.message = f"Only in some replies. {miss.message}"
            # The run's totals take the place of these at its end.
            self.note(miss, severity, seen=Seen(times=1, of=2))

    def note_escaped(self, fault: Fault) -> None:
        """As `note_passing`, for a fault that `ask` has not counted."""
        self.run.ledger.judged.append(fault.code)
        self.note_passing([fault])

    def said(self, fault: Fault) -> str:
        return message_of(self.run, fault)

    def record(self, reply: Reply) -> Reply:
        self.exchanges.append(exchange_of(reply, self.run.redact))
        return reply

    def send(self, request: Query) -> Reply:
        """One exchange, unjudged."""
        return self.record(self.run.send(request.route.path, self.run.body(request), request.patience))

    def ask(self, request: Query, judge: Judge = right_answer, attempts: int = ATTEMPTS) -> Reply:
        """A reply that satisfies the judge. A miss is raised only once it has been repeated."""
        if not self.run.can_switch:
            request = replace(request, thinking=None)
        misses: list[Fault] = []
        while len(misses) < attempts:
            try:
                reply = self._routed(request)
                if fault := judge(request, reply):
                    raise fault
            except Fault as miss:
                self.run.ledger.judged.append(miss.code)
                if miss.reply is None or miss.reply.failure:
                    raise
                # A loop is bad luck that another sample may escape. A thought that is merely long is not.
                if miss.code in NO_VERDICT and not thoughts_loop(miss.reply):
                    raise
                misses.append(miss)
                if (
                    miss.may_be_the_model
                    and miss.code != "garbage_output"
                    and len(misses) == 2
                    and not miss.reply.thought
                ):
                    # Sampling makes a weak model miss by chance. Greedy decoding is only unsafe for thoughts.
                    request = replace(request, extra={"temperature": 0, **request.extra})
                continue
            self.run.ledger.judged.append("")
            if not (request.conversation or request.extra.keys() - {"temperature"}):
                self.run.answers.setdefault((request.question, request.thinking), reply)
            self.note_passing(misses)
            return reply
        usual = max(reversed(misses), key=lambda last: sum(miss.code == last.code for miss in misses))
        self.note_passing([miss for miss in misses if miss.code != usual.code and not miss.may_be_the_model])
        raise usual

    def _routed(self, request: Query) -> Reply:
        """A finished reply with its text in the right fields; any other routing is noted and undone."""
        reply = self._finished(request)
        fault = misrouting(self.run, request, reply)
        if fault is None:
            if reply.thought and reply.reasoning_tokens == 0:
                message = f"{len(reply.reasoning)} characters of reasoning came back, with `reasoning_tokens: 0`."
                self.note(Fault("reasoning_tokens_unreported", message, reply), "warning")
            return reply
        unanswered = fault.code in ("answer_in_reasoning", "reasoning_unfinished")
        in_a_call = request.conversation and request.conversation.tools and TOOL_MARKUP.search(reply.reasoning)
        if unanswered and ("tools" in request.extra or in_a_call):  # The call may be what is in there.
            return rerouted(reply, "answer_in_reasoning")
        if fault.code == "reasoning_unfinished":
            raise fault
        if fault.code == "reasoning_leaked" and self._inline(reply):
            return rerouted(reply, fault.code)
        ledger, seen = self.run.ledger, Misrouting(fault.code, request.thinking, request.stream)
        ledger.cases += [_case(request)] * (fault.code == "answer_in_reasoning")
        if seen not in ledger.misrouted or not _can_undo(request, reply):
            return self._confirmed(request, reply, fault)
        known, reported = ledger.misrouted[seen]
        if self.required and not reported:
            self._note_routing(request, known)
        self.faults.append(known)
        return rerouted(reply, fault.code)

    def _confirmed(self, request: Query, reply: Reply, fault: Fault) -> Reply:
        """Ask again, and by the other path, before naming a routing fault."""
        run, code = self.run, fault.code
        again = self._with_raw_tokens(request)
        repeated = misrouting(run, request, again)
        # Markers are proof at first sight: a model that decides for itself may not think the second time.
        if repeated is None and split_thoughts(reply.content)[1] == reply.content:
            self.note_escaped(fault)
            return again
        if repeated and repeated.code == fault.code:
            fault = repeated
        other = self._other_path(request, fault)
        # A model may slip twice running, and then not on the other path. An agent's many requests would meet that.
        may_be_chance = other and request.conversation and fault.may_be_the_model
        if may_be_chance and not misrouting(run, request, again := self._finished(request)):
            self.note_escaped(fault)
            return again
        if other and (request.stream or fault.code == "wrong_answer"):
            bad, good = ("streamed", "whole") if request.stream else ("whole", "streamed")
            fault.code = "stream_mismatch"
            fault.message = f"The {good} reply is sound and the {bad} one is not. {fault.message}"
        elif other:
            # The whole reply is the reference, so its fault keeps its own name and its own fix.
            self.note(
                Fault("stream_mismatch", "Streamed replies are sound, and only whole ones are not.", reply), "info"
            )
        elif not _can_undo(request, reply):
            raise fault
        if request.thinking is not None:
            fault.message = f"With thinking {'on' if request.thinking else 'off'}: {fault.message}"
        # Another route's fault may be that route's alone.
        for stream in ([request.stream] if other else [True, False]) if request.route is CHAT else []:
            run.ledger.misrouted[Misrouting(code, request.thinking, stream)] = fault, self.required
        self._note_routing(request, fault)
        return other or rerouted(reply, fault.code)

    def _with_raw_tokens(self, request: Query) -> Reply:
        """Ask for what was generated before any parser saw it, where the engine offers that."""
        if request.route is CHAT and (asks := self.run.server.api.raw_tokens_field):
            try:
                return self._finished(replace(request, extra={**request.extra, asks: True}))
            except Fault as fault:
                if fault.code != "request_rejected":
                    raise
        return self._finished(request)

    def _inline(self, reply: Reply) -> bool:
        if self.run.expected.inline_reasoning is not None:
            return self.run.expected.inline_reasoning
        # A parser that returns the same thoughts in both fields has understood them, and was told to keep them.
        in_both = reply.thought and reply.reasoning.strip() in reply.content
        opener = self.run.family.inline_opener
        restored = bool(opener) and reply.content.lstrip().startswith(opener)
        return in_both or restored or keeps_thoughts_inline(self.run.server.reasoning_parser or "")

    def _other_path(self, request: Query, fault: Fault) -> Reply | None:
        """The whole reply to a streamed request, or the reverse, if that one is free of the fault."""
        if not self.run.dialect.stream:
            return None
        other = self._finished(replace(request, stream=not request.stream))
        lost_thoughts = fault.code in ("reasoning_leaked", "reasoning_dropped") and not other.thought
        return None if lost_thoughts or misrouting(self.run, request, other) else other

    def _note_routing(self, request: Query, fault: Fault) -> None:
        if request.thinking is None:
            return self.note(fault)
        asked_for = self.run.expected.requires("switch") or (bool(request.extra) and self.required)
        return self.note(fault, "error" if asked_for else "warning")

    def _most(self, request: Query) -> int:
        return min(self.run.budget.most, _room(request, self.run.server.context or 10**9))

    def _is_unseen(self, request: Query) -> bool:
        """Nothing shows that a whole reply has gone wrong until its end, so it gets only what streams have needed."""
        return self.run.dialect.stream and not request.stream

    def first_budget(self, request: Query) -> int:
        run, start = self.run, self.run.budget.start
        if self._is_unseen(request):
            start = min(start, max(Budget.parse(run.expected.budget).start, 2 * run.longest_reply))
        return min(request.max_tokens or start, self._most(request))

    def _finished(self, request: Query) -> Reply:
        """A reply that reached its end. When the budget runs out, change one thing at a time."""
        first, most = replace(request, max_tokens=self.first_budget(request)), self._most(request)
        arms = [self._delivered(first)]
        if self._is_unseen(request) and starved(request, arms[0], roomy=arms[0].budget >= ROOMY):
            needed = self._finished(replace(request, stream=True)).tokens
            most = min(most, max(ROOMY, 2 * needed))
            arms.append(self._delivered(replace(request, max_tokens=most)))
        while starved(request, last := arms[-1], roomy=last.budget >= ROOMY):
            capped = last.finish_reason == "length" and (last.completion_tokens or last.budget) < 0.9 * last.budget
            if last.budget >= most or capped or (len(arms) > 1 and last.budget <= arms[-2].budget):
                break
            arms.append(self._delivered(replace(request, max_tokens=min(last.budget * GROWTH, most))))
        answered = not starved(request, last, roomy=True)
        if answered and (len(arms) == 1 or not any(arm.thought or starved(request, arm, roomy=True) for arm in arms)):
            return last
        return self._exhausted(first, arms, answered=answered)

    def _exhausted(self, first: Query, arms: list[Reply], *, answered: bool) -> Reply:
        run, last = self.run, arms[-1]
        loops, stutters = (not answered and all(map(test, arms)) for test in (thoughts_loop, thoughts_stutter))
        confirmed = len(arms) > 1 or last.budget >= ROOMY
        if not (answered or loops or last.thought or last.spoke) and last.budget >= ROOMY:
            raise Fault("reasoning_dropped", f"{last.tokens} tokens were generated, and none came back.", last)
        spent = f"Ran out of tokens before answering, at {arms[0].tokens}"
        helps = ""
        if first.thinking is not False and run.can_switch and first.route is CHAT:
            arms.append(off := self.send(replace(first, thinking=False)))
            helps = " Thinking off gave an answer." if off.spoke and not (off.failure or off.ran_out) else ""
        self.arms = self.arms or tuple(exchange_of(arm, run.redact) for arm in arms)
        # Garbage costs a reload, so it takes two of: a stutter, a loop that more room confirms, no other way to answer.
        if loops and stutters + confirmed + (not helps) >= 2:
            raise Fault(
                "garbage_output", "The thoughts go round in circles", last, (last.reasoning or last.content)[-200:]
            )
        if not answered:
            more = f" and at {last.tokens}" if last is not arms[0] else ""
            more += ", where the server stopped it" if last.tokens < 0.9 * last.budget else ""
            fix = _STUCK if loops and confirmed else ""
            raise Fault("budget_exhausted", f"{spent}{more}, so there is no verdict.{helps}", last, fix=fix)
        run.budget = run.budget._replace(start=max(run.budget.start, last.budget))
        fix = f"Have clients allow well over {last.tokens} tokens, or turn thinking off."
        self.note(Fault("budget_exhausted", f"{spent}; it needed {last.tokens}.{helps}", arms[0], fix=fix), "info")
        return last

    def _delivered(self, request: Query) -> Reply:
        """A reply that arrived intact and is text."""
        reply = self.send(request)
        while reply.status in (400, 422) and _TOO_LONG.search(reply.error) and reply.budget > 32:
            context = int(named[1]) if (named := _CONTEXT.search(reply.error)) else None
            self.run.server.context = self.run.server.context or context
            room = _room(request, context) if context else 0
            fits = room if 32 < room < reply.budget else reply.budget // 2
            reply = self.send(request := replace(request, max_tokens=fits))
        fault = unparsable_garbage(request.question, reply) or transport_fault(reply)
        if (
            fault
            and fault.code == "server_error"
            and (request.conversation or not self.run.hiccups)
            and reply.pieces <= reply.budget
        ):
            reply = self.send(request)
            if reply.failure == "unreachable":
                fault.message = f"The server died on this request. {fault.message}"
                raise fault
            if not reply.failure:
                self.run.hiccups += 1
                self.note_escaped(fault)
        fault = unparsable_garbage(request.question, reply) or transport_fault(reply)
        if fault := fault or whitespace_runaway(request, reply) or garbage(request.question, reply):
            raise fault
        return reply
