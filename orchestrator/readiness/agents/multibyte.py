"""Multi-byte text comes back as it went. A model that cannot copy it is weak, and is no server's fault."""

import json
import re
from dataclasses import replace

from orchestrator.readiness.agents.player import Player
from orchestrator.readiness.agents.script import EMOJI, KOREAN
from orchestrator.readiness.conversation import Conversation
from orchestrator.readiness.fault import Fault
from orchestrator.readiness.probe import ATTEMPTS
from orchestrator.readiness.reply import Reply, parse_json, text_at
from orchestrator.readiness.run import Query


def _spoilt(char: str) -> str:
    """The character, or what a careless decoder makes of it."""
    if char.isascii():
        return re.escape(char)
    raw = char.encode()
    forms = (char, json.dumps(char)[1:-1], "".join(f"<0x{byte:02X}>" for byte in raw))
    misread = rf"{re.escape(raw[:1].decode('latin-1'))}[\x80-\u2122\ufffd]{{{len(raw) - 1}}}"
    return rf"(?:{'|'.join(map(re.escape, forms))}|{misread}|\ufffd{{1,{len(raw)}}}|\?)"


_SPOILT = re.compile(rf"{''.join(map(_spoilt, KOREAN))}(?: {_spoilt(EMOJI)})?")
_THINNED = re.compile("".join(f"{re.escape(char)}?" for char in KOREAN))


def damage_in(text: str) -> str | None:
    """A copy that is right but for characters that only a decoder would write."""
    copies = (found[0] for found in _SPOILT.finditer(text))
    return next((copy for copy in copies if copy.removesuffix(f" {EMOJI}") != KOREAN), None)


def _texts(reply: Reply) -> str:
    saved = (text_at(parse_json(call["arguments"]), "text") for call in reply.calls.values())
    return "\n".join([reply.content, *saved])


def _intact(request: Query, reply: Reply) -> Fault | None:
    damaged = damage_in(_texts(reply))
    return Fault("text_corrupted", f'"{KOREAN}" came back as', reply, damaged) if damaged else None


def _has_gaps(reply: Reply) -> bool:
    return len(KOREAN) / 2 < max(len(found[0]) for found in _THINNED.finditer(_texts(reply))) < len(KOREAN)


def echo(player: Player, conversation: Conversation) -> None:
    request = player.request(conversation)
    reply = player.ask(request, _intact)
    greedy = replace(request, extra={"temperature": 0})
    # A model may skip a syllable too, but not on one path alone.
    for _ in range(ATTEMPTS):
        if not (_has_gaps(reply) and KOREAN in _texts(player.ask(replace(greedy, stream=not player.stream), _intact))):
            return
        reply = player.ask(greedy, _intact)
    if _has_gaps(reply):
        message = f"Characters go missing from {'streamed' if player.stream else 'whole'} replies only"
        raise Fault("text_corrupted", message, reply, _texts(reply))
