"""One named check, which asks again until a miss can be trusted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from orchestrator.readiness.evidence import AGENT_PROBES, Evidence
from orchestrator.readiness.fault import NO_VERDICT, Fault, Skipped
from orchestrator.readiness.reading import thoughts_loop
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.rerouting import routed
from orchestrator.readiness.run import ProbeRun, Query
from orchestrator.readiness.transcript import exchange_of
from orchestrator.results import ProbeResult

Judge = Callable[[Query, Reply], Fault | None]
ATTEMPTS, KEPT = 3, 12
_NO_FAULT = (*NO_VERDICT, "reasoning_tokens_unreported", "thinking_default_wrong")


def right_answer(request: Query, reply: Reply) -> Fault | None:
    question = request.question
    if question.answered_in(reply.content):
        return None
    return Fault(
        "wrong_answer", f'"{question.text[-120:]}" should get {question.answers[0]}, and got', reply, reply.content
    )


def any_answer(request: Query, reply: Reply) -> None:
    return None


class Probe(Evidence):
    def __init__(self, run: ProbeRun, name: str, *, required: bool = True) -> None:
        super().__init__(run, name, required=required)
        self.outcome: Literal["passed", "failed", "inconclusive", "skipped"] = "skipped"
        self.summary = "An earlier probe did not pass."
        self.fault: Fault | None = None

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
        grave = ("error", "warning") if self.name in AGENT_PROBES and not self.required else ("error",)
        if errors := [one for one in self.findings if one.severity in grave and one.code not in _NO_FAULT]:
            self.summary, self.outcome = errors[0].message, "failed"
        return self.fault is None

    def result(self) -> ProbeResult:
        exchanges = self.exchanges
        if self.name.startswith(AGENT_PROBES):
            # Dozens of sound conversations would make each record a megabyte.
            exchanges = [exchange_of(fault.reply, self.run.redact) for fault in self.faults[:KEPT] if fault.reply]
        return ProbeResult(
            name=self.name,
            outcome=self.outcome,
            required=self.required,
            summary=self.summary,
            exchanges=tuple(exchanges),
            arms=self.arms,
        )

    def ask(self, request: Query, judge: Judge = right_answer, attempts: int = ATTEMPTS) -> Reply:
        """A reply that satisfies the judge. A miss is raised only once it has been repeated."""
        if not self.run.can_switch:
            request = replace(request, thinking=None)
        misses: list[Fault] = []
        while len(misses) < attempts:
            try:
                reply = routed(self, request)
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
