"""One shape for every engine's reply, whole or streamed."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

Failure = Literal["unreachable", "silent", "busy", "broken", "status"]
KEPT_OF_AN_ERROR = 4000
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text", "thinking")


@dataclass
class Reply:
    path: str = ""
    request: dict[str, Any] | None = None
    status: int | None = None
    failure: Failure | None = None
    error: str = ""
    document: Any = None
    """The parsed body, unless it was a stream."""
    model: str = ""
    content: str = ""
    reasoning: str = ""
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    token_ids: list[int] = field(default_factory=list)
    pieces: int = 0
    """How many events carried text. A role-only chunk or a ping is not one."""
    first_token: float | None = None
    last_token: float = 0
    seconds: float = 0

    @property
    def budget(self) -> int:
        """The tokens that the request asked to have generated; 0 for any other request."""
        return count_at(self.request, "max_tokens") or count_at(self.request, "max_completion_tokens") or 0

    @property
    def thought(self) -> bool:
        return bool(self.reasoning.strip())

    @property
    def spoke(self) -> bool:
        return bool(self.content.strip() or self.calls)

    @property
    def ran_out(self) -> bool:
        spent = not self.spoke and 0 < self.budget <= self.tokens  # Not every server says `length`.
        return spent or self.finish_reason in ("length", "repetition")

    @property
    def tokens(self) -> int:
        return self.completion_tokens or self.pieces

    @property
    def tokens_per_second(self) -> float | None:
        if self.pieces < 6 or self.first_token is None or self.last_token <= self.first_token:
            return None
        return self.tokens * (1 - 1 / self.pieces) / (self.last_token - self.first_token)

    def fail(self, failure: Failure, error: str) -> None:
        if self.failure is None:
            self.failure, self.error = failure, error[:KEPT_OF_AN_ERROR]

    def fail_as_endless(self) -> None:
        self.fail("broken", f"The stream did not end: it passed {self.pieces} tokens, with max_tokens {self.budget}.")

    def absorb(self, document: Any) -> bool:
        """Add a whole reply or one event of a stream, and say whether it carried a token."""
        if dig(document, "error") or dig(document, "object") == "error":
            self.fail("broken", f"The reply carried an error under HTTP 200: {error_text(document)}")
            return False
        self.model = text_at(document, "model") or self.model
        if usage := dig(document, "usage"):
            self.prompt_tokens = count_at(usage, "prompt_tokens")
            self.completion_tokens = count_at(usage, "completion_tokens")
            counts = (
                count_at(usage, "completion_tokens_details", "reasoning_tokens"),
                count_at(usage, "reasoning_tokens"),
            )
            self.reasoning_tokens = max((count for count in counts if count is not None), default=None)
        choice = dig(document, "choices", 0)
        if count_at(choice, "index"):
            return False
        self.finish_reason = text_at(choice, "finish_reason") or self.finish_reason
        self.token_ids += [token for token in list_at(choice, "token_ids") if isinstance(token, int)]
        message = dig(choice, "delta") or (None if self.pieces else dig(choice, "message"))
        content = text_at(message, "content")
        reasoning = next(filter(None, (text_at(message, name) for name in _REASONING_FIELDS)), "")
        for part in list_at(message, "content"):
            content += text_at(part, "text")
            reasoning += text_at(part, "thinking") + "".join(
                text_at(inner, "text") for inner in list_at(part, "thinking")
            )
        self.content += content
        self.reasoning += reasoning
        calls = list_at(message, "tool_calls")
        for position, call in enumerate(calls):
            self._absorb_call(count_at(call, "index") or position, dig(call, "function"))
        carried = bool(content or reasoning or calls)
        self.pieces += carried
        return carried

    def _absorb_call(self, index: int, function: Any) -> None:
        call = self.calls.setdefault(index, {"name": "", "arguments": ""})
        if (name := text_at(function, "name")) != call["name"]:
            call["name"] += name
        arguments = dig(function, "arguments")
        call["arguments"] += json.dumps(arguments) if isinstance(arguments, dict) else text_at(function, "arguments")


def parse_json(text: str | bytes) -> Any:
    """The value, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def dig(value: Any, *path: str | int) -> Any:
    """The value at a path in JSON of any shape, or None."""
    for step in path:
        if isinstance(step, str):
            value = value.get(step) if isinstance(value, dict) else None
        else:
            value = value[step] if isinstance(value, list) and step < len(value) else None
    return value


def text_at(value: Any, *path: str | int) -> str:
    return found if isinstance(found := dig(value, *path), str) else ""


def count_at(value: Any, *path: str | int) -> int | None:
    return found if type(found := dig(value, *path)) is int and 0 <= found < 2**40 else None


def list_at(value: Any, *path: str | int) -> list[Any]:
    return found if isinstance(found := dig(value, *path), list) else []


def error_text(document: Any) -> str:
    """The message of an error body: nested in vLLM and llama.cpp, flat in SGLang, a bare string for a 401."""
    paths = ("error", "message"), ("error",), ("message",), ("detail",)
    return next(filter(None, (text_at(document, *path) for path in paths)), "") or json.dumps(document)
