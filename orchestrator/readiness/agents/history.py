"""Every part of a conversation's history is accepted, and reaches the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.readiness.agents import script
from orchestrator.readiness.agents.player import Player
from orchestrator.readiness.conversation import Conversation
from orchestrator.readiness.fault import Fault
from orchestrator.readiness.probe import ATTEMPTS
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.run import Query

_PARTS = {
    "system": "The system message",
    "note": "A second system or developer message",
    "user": "An earlier turn of the user's",
    "assistant": "An earlier turn of the assistant's",
    "tool": "A tool's result",
}
_PARTS_AS_CODE = "{'type': 'text'"


@contextmanager
def as_history(conversation: Conversation) -> Iterator[None]:
    """The route is known to take a first question with tools, so a refusal is of the history's shape."""
    try:
        yield
    except Fault as fault:
        if not (fault.reply and fault.reply.was_turned_down):
            raise
        message = f"The server rejects {conversation.shape}. {fault.message}"
        raise Fault("history_rejected", message, fault.reply, cause=conversation.shape) from None


def lacking(reply: Reply, words: tuple[str, ...]) -> tuple[str, ...]:
    """A word in a thought or a call has arrived too."""
    text = " ".join([reply.content, reply.reasoning, *(call["arguments"] for call in reply.calls.values())]).lower()
    return tuple(word for word in words if word.partition("-")[0] not in text)


def lost(conversation: Conversation, word: str, reply: Reply, proof: str) -> Fault:
    role = next(turn.role for turn in conversation.turns if word in turn.text)
    cause = conversation.shape if role == "note" else role
    message = f"{_PARTS[role]} does not reach the model: {proof}. The reply was"
    return Fault("history_lost", message, reply, reply.content, cause=cause)


def check_arrival(player: Player, request: Query, reply: Reply, words: tuple[str, ...]) -> tuple[str, ...]:
    """Of the words that the reply lacks, those on which the prompt's size is silent."""
    assert request.conversation
    arrived = {word: player.reaches(request, word) for word in lacking(reply, words)}
    for word in (word for word, has in arrived.items() if has is False):
        raise lost(request.conversation, word, reply, "the prompt has the same size however long it is")
    return tuple(word for word, has in arrived.items() if has is None)


def recall(player: Player, conversation: Conversation) -> None:
    words = tuple(word for word in script.WORDS if any(word in turn.text for turn in conversation.turns))
    request = player.request(conversation, *words)
    with as_history(conversation):
        reply = player.ask(request)
        missing = check_arrival(player, request, reply, words)
        for _ in range(ATTEMPTS - 1):
            missing = missing and lacking(reply := player.ask(request), missing)
    if missing and not lacking(player.ask(player.request(script.told_outright(conversation, words), *words)), words):
        raise lost(conversation, missing[0], reply, "it repeats the same word from a question, and never from there")


def rendering(player: Player) -> None:
    """What no answer would miss, though an agent does: its own calls, and its tools' parameters."""
    run, request = player.probe.run, player.request(script.EARLIER)
    if script.HERON not in (prompt := run.server.rendered(run.body(request), tail=None)):
        return
    parameter = "folder_depth"
    tool = {**script.READ, "parameters": {"type": "object", "properties": {parameter: {"type": "integer"}}}}
    offering = replace(request, conversation=replace(script.ONE_CALL, tools=(tool,)))
    marks = {
        "The model's own earlier tool calls do": (request, script.EARLIER_PATH, prompt),
        "A tool's parameters do": (offering, parameter, run.server.rendered(run.body(offering), tail=None)),
    }
    for what, (asked, mark, shown) in marks.items():
        # An engine may render for us by another path than it does for the model, so the count must agree.
        if shown and mark not in shown and player.reaches(asked, mark) is False:
            message = f"{what} not reach it: the chat template leaves them out."
            player.probe.note(Fault("history_lost", message, player.glance(asked), cause=mark))
    if _PARTS_AS_CODE in prompt:
        message = "A message in parts reaches the model as Python source"
        said = prompt[prompt.index(_PARTS_AS_CODE) :]
        raise Fault("history_lost", message, player.glance(request), said, cause="parts")
