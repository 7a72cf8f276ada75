"""Known answers, in sequence and then at once: deadlocks across nodes start at the second or third request."""

from dataclasses import replace
from functools import partial

from orchestrator.readiness.fault import Fault
from orchestrator.readiness.probe import Probe
from orchestrator.readiness.probes.identity import check_author
from orchestrator.readiness.questions import KNOWN, SUM, Question
from orchestrator.readiness.reading import transport_fault
from orchestrator.readiness.run import Dialect, Query
from orchestrator.threads import together

_REFUSALS = ("request_rejected", "server_error")


def answers(probe: Probe) -> str:
    run = probe.run
    misses: list[Fault] = []
    for question in KNOWN:
        try:
            _answer(probe, question)
        except Fault as fault:
            if fault.code != "wrong_answer" or misses:
                raise
            misses.append(fault)
            run.known.remove(question)
    if misses:
        misses[0].message = f"The other questions were answered, so this may be a weak model. {misses[0].message}"
        probe.note(misses[0], "warning")
    return f"{len(run.known)} of {len(KNOWN)} known answers came back right, one after another."


def _answer(probe: Probe, question: Question) -> None:
    request = Query(question, thinking=False)
    try:
        reply = probe.ask(request)
    except Fault as fault:
        refused = fault.code in _REFUSALS and fault.reply and fault.reply.pieces <= fault.reply.budget
        if not (question is KNOWN[0] and refused and _find_dialect(probe, fault)):
            raise
        reply = probe.ask(request)
    check_author(probe, reply)


def _find_dialect(probe: Probe, fault: Fault) -> bool:
    """After a first request fails, find which of its optional parts the server takes. Says whether any was to blame."""
    run = probe.run
    plain = Dialect(stream=False, usage=False, switch=False)
    if "max_completion_tokens" in fault.message and fault.code == "request_rejected":
        plain.budget_key = "max_completion_tokens"

    def refusal(dialect: Dialect) -> Fault | None:
        run.dialect = dialect
        return transport_fault(probe.send(Query(SUM, False if dialect.switch else None, max_tokens=16)))

    if refusal(plain):
        return False
    switch_fault = refusal(replace(plain, switch=True))
    plain.switch = not switch_fault
    if refusal(replace(plain, stream=True, usage=True)) and (stream_fault := refusal(replace(plain, stream=True))):
        run.dialect = plain
        # A server need not offer streams, but one that offers them must not break them.
        stream_fault.message = f"Only with `stream`: {stream_fault.message}"
        probe.note(stream_fault, "warning" if stream_fault.code == "request_rejected" else "error", about="stream")
    return run.dialect != Dialect()


def concurrent(probe: Probe) -> str:
    """Each round is judged as a whole, since a retry on its own would no longer be concurrent."""
    run = probe.run
    questions = (run.known * 2)[: len(KNOWN)]

    def miss(request: Query) -> Fault | None:
        try:
            probe.ask(request, attempts=1)
        except Fault as fault:
            if fault.code not in ("wrong_answer", "garbage_output", "reasoning_unfinished"):
                raise
            return fault
        return None

    extra: dict[str, int] = {}
    earlier: list[Fault] = []
    for _ in range(3):
        outcomes = together(partial(miss, Query(question, thinking=False, extra=extra)) for question in questions)
        misses = sorted(filter(None, outcomes), key=lambda fault: fault.code)
        if len(misses) < 2 and not any(fault.code == "garbage_output" for fault in misses):
            probe.note_passing(earlier)
            return f"{len(questions) - len(misses)} of {len(questions)} came back right when asked at once."
        earlier += misses
        if run.can_switch and not run.thinks(False):
            extra = {"temperature": 0}
    misses[0].message = f"Only when requests run at once. {misses[0].message}"
    raise misses[0]


def survival(probe: Probe) -> str:
    """After a request fails, tells a server that refused it from one that is gone."""
    probe.ask(Query(probe.run.known[0], thinking=False))
    return "The server still answers after the failed requests."
