"""Whole replies route text as the streamed ones did. Engines parse the two with separate code."""

from functools import partial

from orchestrator.readiness.probe import Probe, any_answer
from orchestrator.readiness.reading import Fault
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.session import Request, together


def _compare(probe: Probe, thinking: bool | None) -> None:
    question = probe.session.known[0]
    streamed = probe.session.answers.get((question, thinking))

    def alike(request: Request, whole: Reply) -> Fault | None:
        nonlocal streamed
        # The model may choose differently each time, so a difference must survive asking both ways again.
        if streamed is None or streamed.thought != whole.thought:
            streamed = probe.ask(Request(question, thinking), any_answer)
        if streamed.thought != whole.thought:
            has, lacks = ("streamed", "whole") if streamed.thought else ("whole", "streamed")
            message = f"The {has} reply has reasoning, and the {lacks} one never does."
            return Fault("stream_mismatch", message, whole if streamed.thought else streamed)
        if not question.answered_in(whole.content) and question.answered_in(streamed.content):
            return Fault("wrong_answer", "The streamed reply is right, but the whole one is", whole, whole.content)
        return None

    probe.ask(Request(question, thinking, stream=False), alike)


def stream(probe: Probe) -> str:
    if not probe.session.dialect.stream:
        return "Streaming does not work here, so every probe used whole replies."
    together(
        partial(_compare, probe, thinking) for thinking in ((None, False) if probe.session.can_switch else (None,))
    )
    return "Streamed and whole replies agree."
