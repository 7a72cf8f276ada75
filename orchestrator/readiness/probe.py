"""Asking until the answer can be trusted: with enough room, again after a miss, and by the other path."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from orchestrator.findings import Finding, Severity
from orchestrator.readiness.advice import finding_for
from orchestrator.readiness.expectations import keeps_thoughts_inline
from orchestrator.readiness.markers import split_thoughts
from orchestrator.readiness.reading import (
    Fault,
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
from orchestrator.readiness.run import ProbeRun, Request
from orchestrator.readiness.server import CHAT
from orchestrator.readiness.transcript import exchange_of
from orchestrator.results import Exchange, ProbeResult

Judge = Callable[[Request, Reply], Fault | None]
ATTEMPTS, GROWTH, ROOMY = 3, 16, 512
NO_VERDICT = ("budget_exhausted", "server_busy")
_WORTH_NOTING_ONCE: dict[str, Severity] = {
    "garbage_output": "info",
    "reasoning_unfinished": "info",
    "whitespace_runaway": "warning",
}
_STUCK = "The thoughts go round in circles, so check the server's sampling against the model card."
_TOO_LONG = re.compile(r"context|max_(?:completion_|new_)?tokens|max_model_len", re.IGNORECASE)
_CONTEXT = re.compile(r"(?:context (?:length|size)|allowed length|max_model_len)\D{0,20}(\d{3,9})\b", re.IGNORECASE)


def right_answer(request: Request, reply: Reply) -> Fault | None:
    question = request.question
    if question.answered_in(reply.content):
        return None
    return Fault(
        "wrong_answer", f'"{question.text[-120:]}" should get {question.answers[0]}, and got', reply, reply.content
    )


def any_answer(request: Request, reply: Reply) -> None:
    return None


def _room(request: Request, context: int) -> int:
    # Four characters a token is typical of English; the margin covers the template and any tools.
    return max(context - len(request.question.text) // 4 - 64, 16)


def _can_undo(request: Request, reply: Reply) -> bool:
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
        self.exchanges: list[Exchange] = []
        self.arms: tuple[Exchange, ...] = ()

    def carry_out(self, check: Callable[["Probe"], str]) -> bool:
        """Run the check, which returns its summary or raises a fault. Says whether it reached its end."""
        try:
            self.summary, self.outcome, self.fault = check(self), "passed", None
        except Fault as fault:
            self.fault = fault
            self.note(fault, "warning" if fault.code in NO_VERDICT else None)
            self.summary = self.findings[-1].message
            self.outcome = "inconclusive" if fault.code in NO_VERDICT else "failed"
        if errors := [finding for finding in self.findings if finding.severity == "error"]:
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

    def note(self, fault: Fault, severity: Severity | None = None, about: str = "") -> None:
        severity = severity or ("error" if self.required else "warning")
        self.findings.append(finding_for(self.run, fault, severity, about or self.name))

    def record(self, reply: Reply) -> Reply:
        self.exchanges.append(exchange_of(reply, self.run.redact))
        return reply

    def send(self, request: Request) -> Reply:
        """One exchange, unjudged."""
        return self.record(self.run.send(CHAT, self.run.body(request), request.patience))

    def ask(self, request: Request, judge: Judge = right_answer, attempts: int = ATTEMPTS) -> Reply:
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
                if miss.reply is None or miss.reply.failure:
                    raise
                # A loop is bad luck that another sample may escape. A thought that is merely long is not.
                if miss.code in NO_VERDICT and not thoughts_loop(miss.reply):
                    raise
                misses.append(miss)
                if miss.code == "wrong_answer" and len(misses) == 2 and not miss.reply.thought:
                    # Sampling makes a weak model miss by chance. Greedy decoding is only unsafe for thoughts.
                    request = replace(request, extra={"temperature": 0, **request.extra})
                continue
            if not request.extra.keys() - {"temperature"}:
                self.run.answers.setdefault((request.question, request.thinking), reply)
            if misses and misses[0].code in _WORTH_NOTING_ONCE:
                misses[0].message = f"Not repeated when asked again. {misses[0].message}"
                self.note(misses[0], _WORTH_NOTING_ONCE[misses[0].code])
            return reply
        raise max(reversed(misses), key=lambda last: sum(miss.code == last.code for miss in misses))

    def _routed(self, request: Request) -> Reply:
        """A finished reply with its text in the right fields; any other routing is noted and undone."""
        reply = self._finished(request)
        fault = misrouting(self.run, request, reply)
        if fault is None:
            if reply.thought and reply.reasoning_tokens == 0:
                message = f"{len(reply.reasoning)} characters of reasoning came back, with `reasoning_tokens: 0`."
                self.note(Fault("reasoning_tokens_unreported", message, reply), "warning")
            return reply
        unanswered = fault.code in ("answer_in_reasoning", "reasoning_unfinished")
        if unanswered and "tools" in request.extra:  # The call may be what is in there.
            return rerouted(reply, "answer_in_reasoning")
        if fault.code == "reasoning_unfinished":
            raise fault
        known = (fault.code, request.thinking) in self.run.misrouted and _can_undo(request, reply)
        if known or (fault.code == "reasoning_leaked" and self._inline(reply)):
            return rerouted(reply, fault.code)
        return self._confirmed(request, reply, fault)

    def _confirmed(self, request: Request, reply: Reply, fault: Fault) -> Reply:
        """Ask again, and by the other path, before naming a routing fault."""
        run = self.run
        again = self._with_raw_tokens(request)
        repeated = misrouting(run, request, again)
        # Markers are proof at first sight: a model that decides for itself may not think the second time.
        if repeated is None and split_thoughts(reply.content)[1] == reply.content:
            return again
        if repeated and repeated.code == fault.code:
            fault = repeated
        other = self._other_path(request, fault)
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
        elif self.required:
            run.misrouted.add((fault.code, request.thinking))
        self._note_routing(request, fault)
        return other or rerouted(reply, fault.code)

    def _with_raw_tokens(self, request: Request) -> Reply:
        """Ask for what was generated before any parser saw it, where the engine offers that."""
        if asks := self.run.server.api.raw_tokens_field:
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

    def _other_path(self, request: Request, fault: Fault) -> Reply | None:
        """The whole reply to a streamed request, or the reverse, if that one is free of the fault."""
        if not self.run.dialect.stream:
            return None
        other = self._finished(replace(request, stream=not request.stream))
        lost_thoughts = fault.code in ("reasoning_leaked", "reasoning_dropped") and not other.thought
        return None if lost_thoughts or misrouting(self.run, request, other) else other

    def _note_routing(self, request: Request, fault: Fault) -> None:
        if request.thinking is None:
            return self.note(fault)
        fault.message = f"With thinking {'on' if request.thinking else 'off'}: {fault.message}"
        asked_for = self.run.expected.requires("switch") or (bool(request.extra) and self.required)
        return self.note(fault, "error" if asked_for else "warning")

    def _finished(self, request: Request) -> Reply:
        """A reply that reached its end. When the budget runs out, change one thing at a time."""
        run = self.run
        most = min(run.budget.most, _room(request, run.server.context or 10**9))
        first = replace(request, max_tokens=min(request.max_tokens or run.budget.start, most))
        arms = [self._delivered(first)]
        while starved(request, last := arms[-1], roomy=last.budget >= ROOMY):
            capped = last.finish_reason == "length" and (last.completion_tokens or last.budget) < 0.9 * last.budget
            if last.budget >= most or capped or (len(arms) > 1 and last.budget <= arms[-2].budget):
                break
            arms.append(self._delivered(replace(request, max_tokens=min(last.budget * GROWTH, most))))
        answered = not starved(request, last, roomy=True)
        if answered and (len(arms) == 1 or not any(arm.thought or starved(request, arm, roomy=True) for arm in arms)):
            return last
        return self._exhausted(first, arms, answered=answered)

    def _exhausted(self, first: Request, arms: list[Reply], *, answered: bool) -> Reply:
        run, last = self.run, arms[-1]
        loops, stutters = (not answered and all(map(test, arms)) for test in (thoughts_loop, thoughts_stutter))
        confirmed = len(arms) > 1 or last.budget >= ROOMY
        if not (answered or loops or last.thought or last.spoke) and last.budget >= ROOMY:
            raise Fault("reasoning_dropped", f"{last.tokens} tokens were generated, and none came back.", last)
        spent = f"Ran out of tokens before answering, at {arms[0].tokens}"
        helps = ""
        if first.thinking is not False and run.can_switch:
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

    def _delivered(self, request: Request) -> Reply:
        """A reply that arrived intact and is text."""
        reply = self.send(request)
        while reply.status in (400, 422) and _TOO_LONG.search(reply.error) and reply.budget > 32:
            room = _room(request, int(named[1])) if (named := _CONTEXT.search(reply.error)) else 0
            fits = room if 32 < room < reply.budget else reply.budget // 2
            reply = self.send(request := replace(request, max_tokens=fits))
        fault = unparsable_garbage(request.question, reply) or transport_fault(reply)
        if fault and fault.code == "server_error" and not self.run.hiccups and reply.pieces <= reply.budget:
            reply = self.send(request)
            if reply.failure == "unreachable":
                fault.message = f"The server died on this request. {fault.message}"
                raise fault
            if not reply.failure:
                self.run.hiccups += 1
                fault.message = f"Not repeated when asked again. {fault.message}"
                self.note(fault, "warning")
        fault = unparsable_garbage(request.question, reply) or transport_fault(reply)
        if fault := fault or whitespace_runaway(request, reply) or garbage(request.question, reply):
            raise fault
        return reply
