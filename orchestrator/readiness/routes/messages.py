"""`/v1/messages`, as Claude Code sends it."""

import json
from itertools import groupby
from typing import Any

from orchestrator.readiness.conversation import Conversation, Turn
from orchestrator.readiness.reply import Reply, count_at, dig, list_at, parse_json, text_at
from orchestrator.readiness.routes.base import Reader, Route

_CACHED = {"cache_control": {"type": "ephemeral"}}
_ENDINGS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_BLOCK_OF = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "tool_use"}
# `input_tokens` alone leaves out what came from the cache.
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def _blocks(turn: Turn) -> list[dict[str, Any]]:
    texts = [{"type": "text", "text": part} for part in turn.parts if part.strip()]
    if turn.role == "tool":
        return [{"type": "tool_result", "tool_use_id": turn.call_id, "content": texts if turn.in_parts else turn.text}]
    thought = {"type": "thinking", "thinking": turn.thought, "signature": turn.signature}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": turn.png}}
    calls = (
        {"type": "tool_use", "id": call.id, "name": call.name, "input": parse_json(call.arguments)}
        for call in turn.calls
    )
    return [*[thought] * bool(turn.thought), *texts, *[image] * bool(turn.png), *calls]


def _body(conversation: Conversation) -> dict[str, Any]:
    roles = {"note": "system", "tool": "user"}
    spoken = (turn for turn in conversation.turns if turn.role != "system")
    body: dict[str, Any] = {
        "messages": [
            {"role": role, "content": [block for turn in turns for block in _blocks(turn)]}
            for role, turns in groupby(spoken, lambda turn: roles.get(turn.role, turn.role))
        ]
    }
    if system := [block | _CACHED for turn in conversation.turns if turn.role == "system" for block in _blocks(turn)]:
        body["system"] = system
    if conversation.tools:
        body["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in conversation.tools
        ]
    if conversation.forced:
        body["tool_choice"] = {"type": "tool", "name": conversation.forced}
    return body


class _Reader(Reader):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._started, self._stop_reason = False, ""
        self._open: dict[int, str] = {}
        """Each block's type. They may overlap, as llama.cpp's do."""
        self._first_inputs: dict[int, Any] = {}
        self._counts: dict[str, int] = {}

    def whole(self, document: Any) -> bool:
        self._about(document)
        for index, block in enumerate(list_at(document, "content")):
            self._start(index, block)
        self._end()
        return isinstance(dig(document, "content"), list)

    def event(self, name: str, document: Any) -> None:
        kind, index = text_at(document, "type"), count_at(document, "index") or 0
        if kind == "ping":
            return
        if name != kind:
            self.breach(f"`{kind}` has no `event:` line of that name, so the SDK skips it")
        elif self._started == (kind == "message_start"):
            self.breach("`message_start` must come first, and once")
        elif kind == "message_start":
            self._started = True
            self._about(dig(document, "message"))
        elif kind == "content_block_start":
            self._start(index, dig(document, "content_block"))
        elif kind == "content_block_delta":
            self._delta(index, dig(document, "delta"))
        elif kind == "content_block_stop" and self._open.pop(index, None) is None:
            self.breach(f"block {index} is stopped, and is not open")
        elif kind == "message_delta":
            self._about({"stop_reason": dig(document, "delta", "stop_reason"), "usage": dig(document, "usage")})
        elif kind == "message_stop":
            for index, block in self._open.items():
                self._object(block, f"block {index} gets no `content_block_stop`")
            if not self._stop_reason:
                self.breach("no `message_delta` gives a `stop_reason`")
            self._end()

    def _object(self, block: str | None, what: str) -> None:
        if block == "tool_use":
            self.reply.flaw(f"In a call's events, {what}")
        else:
            self.breach(what)

    def _about(self, message: Any) -> None:
        self.reply.model = text_at(message, "model") or self.reply.model
        self._stop_reason = text_at(message, "stop_reason") or self._stop_reason
        for key in (*_PROMPT_COUNTS, "output_tokens"):
            self._counts[key] = count_at(message, "usage", key) or self._counts.get(key, 0)

    def _start(self, index: int, block: Any) -> None:
        kind, reply = text_at(block, "type"), self.reply
        if index in self._open or index in reply.calls:
            self._object(kind, f"block {index} is started twice")
        self._open[index] = kind
        if kind == "tool_use":
            reply.calls[index] = {"name": text_at(block, "name"), "arguments": "", "id": text_at(block, "id")}
            self._first_inputs[index] = dig(block, "input")
        reply.signature += text_at(block, "signature")
        reply.add(text_at(block, "text"), text_at(block, "thinking"), of_a_call=kind == "tool_use")

    def _delta(self, index: int, delta: Any) -> None:
        wanted, arguments = _BLOCK_OF.get(text_at(delta, "type")), text_at(delta, "partial_json")
        if wanted and wanted != self._open.get(index):
            self._object(wanted, f"a `{text_at(delta, 'type')}` comes for block {index}, which is no open `{wanted}`")
        elif wanted == "tool_use":
            self.reply.calls[index]["arguments"] += arguments
        self.reply.signature += text_at(delta, "signature")
        self.reply.add(text_at(delta, "text"), text_at(delta, "thinking"), of_a_call=bool(arguments))

    def _end(self) -> None:
        reply, self.ended = self.reply, True
        for index, call in reply.calls.items():
            call["arguments"] = call["arguments"] or json.dumps(self._first_inputs[index], ensure_ascii=False)
        reply.finish_reason = _ENDINGS.get(self._stop_reason, self._stop_reason)
        reply.prompt_tokens = sum(self._counts.get(key, 0) for key in _PROMPT_COUNTS) or None
        reply.completion_tokens = self._counts.get("output_tokens") or None

    def close(self, *, done: bool) -> None:
        self.reply.fail("broken", "The stream ended early, with no `message_stop`.")


MESSAGES = Route(
    "messages", "/v1/messages?beta=true", "a message", _body, _Reader, headers={"anthropic-version": "2023-06-01"}
)
