"""Whole replies route text as the streamed ones did. Engines parse the two with separate code."""

from functools import partial

from orchestrator.readiness.fault import Fault
from orchestrator.readiness.probe import Probe, any_answer
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.run import Query
from orchestrator.threads import together


def _compare(probe: Probe, thinking: bool | None) -> None:
    question = probe.run.known[0]
    plain = Query(question, thinking)
    streamed = [probe.run.answers.get((question, thinking)) or probe.ask(plain, any_answer)]

    def alike(request: Query, whole: Reply) -> Fault | None:
        if not question.answered_in(whole.content) and question.answered_in(streamed[0].content):
            return Fault("wrong_answer", "The streamed reply is right, but the whole one is", whole, whole.content)
        # A model may decide afresh each time whether to think, so the paths differ only if no two replies agree.
        if all(reply.thought != whole.thought for reply in streamed):
            streamed.append(probe.ask(plain, any_answer))
        if any(reply.thought == whole.thought for reply in streamed):
            return None
        has, lacks = ("whole", "streamed") if whole.thought else ("streamed", "whole")
        message = f"The {has} reply has reasoning, and the {lacks} one never does."
        return Fault("stream_mismatch", message, streamed[-1] if whole.thought else whole)

    probe.ask(Query(question, thinking, stream=False), alike)


def stream(probe: Probe) -> str:
    if not probe.run.dialect.stream:
        return "Streaming does not work here, so every probe used whole replies."
    together(partial(_compare, probe, thinking) for thinking in ((None, False) if probe.run.can_switch else (None,)))
    return "Streamed and whole replies agree."
