"""`/v1/chat/completions`, as opencode and the OpenAI SDK send it."""

import json
from typing import Any

from orchestrator.readiness.conversation import Conversation, Turn
from orchestrator.readiness.reply import count_at, dig, list_at, text_at
from orchestrator.readiness.routes.base import Reader, Route

_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text", "thinking")


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "system" if turn.role == "note" else turn.role, "content": turn.text}
    if turn.role == "user" and (turn.in_parts or turn.png):
        images = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{turn.png}"}}] * bool(turn.png)
        message["content"] = [*({"type": "text", "text": part} for part in turn.parts), *images]
    if turn.call_id:
        message["tool_call_id"] = turn.call_id
    if turn.thought:
        message["reasoning_content"] = turn.thought
    if turn.calls:
        # Where a turn has no text, opencode sends "" and the SDK null.
        message["content"] = turn.text or ("" if turn.thought else None)
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
    return message


def _body(conversation: Conversation) -> dict[str, Any]:
    body: dict[str, Any] = {"messages": [_message(turn) for turn in conversation.turns]}
    if conversation.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in conversation.tools]
        forced = {"type": "function", "function": {"name": conversation.forced}}
        body["tool_choice"] = forced if conversation.forced else "auto"
    return body


class _Reader(Reader):
    def whole(self, document: Any) -> bool:
        self.event("", document)
        return isinstance(dig(document, "choices", 0, "message"), dict)

    def event(self, name: str, document: Any) -> None:
        reply = self.reply
        reply.model = text_at(document, "model") or reply.model
        if usage := dig(document, "usage"):
            self._usage(usage)
        choice = dig(document, "choices", 0)
        if count_at(choice, "index"):
            return
        reply.finish_reason = text_at(choice, "finish_reason") or reply.finish_reason
        reply.token_ids += [token for token in list_at(choice, "token_ids") if isinstance(token, int)]
        message = dig(choice, "delta") or (None if reply.pieces else dig(choice, "message"))
        content = text_at(message, "content")
        reasoning = next(filter(None, (text_at(message, name) for name in _REASONING_FIELDS)), "")
        for part in list_at(message, "content"):
            content += text_at(part, "text")
            reasoning += text_at(part, "thinking") + "".join(
                text_at(inner, "text") for inner in list_at(part, "thinking")
            )
        calls = list_at(message, "tool_calls")
        for position, call in enumerate(calls):
            self._call(call, position, streamed=bool(dig(choice, "delta")))
        reply.add(content, reasoning, of_a_call=bool(calls))

    def _usage(self, usage: Any) -> None:
        self.reply.prompt_tokens = count_at(usage, "prompt_tokens")
        self.reply.completion_tokens = count_at(usage, "completion_tokens")
        counts = count_at(usage, "completion_tokens_details", "reasoning_tokens"), count_at(usage, "reasoning_tokens")
        self.reply.reasoning_tokens = max((count for count in counts if count is not None), default=None)

    def _call(self, piece: Any, position: int, *, streamed: bool) -> None:
        reply, index = self.reply, count_at(piece, "index") if streamed else position
        if index is None:
            index = position
            reply.flaw("A streamed call has no `index`")
        name, arguments = text_at(piece, "function", "name"), dig(piece, "function", "arguments")
        if streamed and index not in reply.calls and not (name and text_at(piece, "id")):
            reply.flaw(f"A call's first delta has no `{'id' if name else 'name'}`")
        call = reply.calls.setdefault(index, {"name": "", "arguments": ""})
        if identifier := text_at(piece, "id"):
            call.setdefault("id", identifier)
        if name != call["name"]:
            call["name"] += name
        if isinstance(arguments, dict):
            reply.flaw("A call's `arguments` is an object, where clients expect a string")
        call["arguments"] += (
            json.dumps(arguments) if isinstance(arguments, dict) else text_at(piece, "function", "arguments")
        )

    def close(self, *, done: bool) -> None:
        if not done and self.reply.finish_reason is None:
            self.reply.fail("broken", "The stream ended early, with no finish_reason and no [DONE].")


CHAT = Route("agents", "/v1/chat/completions", "a chat completion", _body, _Reader)
