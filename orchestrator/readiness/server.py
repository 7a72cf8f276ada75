"""What an engine tells about itself beside its answers. Every route here is optional."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from orchestrator.engines import ENGINES
from orchestrator.engines.base import Api
from orchestrator.readiness.client import Client
from orchestrator.readiness.reply import count_at, dig, list_at, text_at

APIS = {name: engine.api for name, engine in ENGINES.items() if engine.api}
CHAT, EMBED, RERANK = "/v1/chat/completions", "/v1/embeddings", "/v1/rerank"
TINY_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    # One token can be a marker that no field shows, so ask for a few.
    "chat": (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}),
    "embed": (EMBED, {"input": "Hi"}),
    "rerank": (RERANK, {"query": "Hi", "documents": ["Hello"]}),
}

# Only what the scheduler moves by working. Queue lengths and request counts grow on a hung server too.
_WORK = re.compile(
    rf"^(?:{'|'.join(APIS)})[:_](?:(?:generation|prompt|realtime)_tokens(?:_total)?|(?:kv|gpu)_cache_usage_perc"
    r"|token_usage|num_used_tokens|tokens_predicted_total|n_decode_total)[{ ].*",
    re.MULTILINE,
)


@dataclass
class Server:
    client: Client
    timeout: float = 5
    model: str = ""
    engine: str = ""
    names: tuple[str, ...] = ()
    """Everything that the server calls the model."""
    context: int | None = None
    reasoning_parser: str | None = None
    """Empty if there is none, and None if the engine does not say."""

    @property
    def api(self) -> Api:
        return APIS.get(self.engine) or Api()

    def _read(self, path: str, body: dict[str, Any] | None = None) -> Any:
        reply = self.client.fetch(path, body, timeout=self.timeout)
        return None if reply.failure else reply.document

    def describe(self, entry: Any) -> None:
        """Learn from the model's entry in `/v1/models`."""
        owner = text_at(entry, "owned_by")
        self.engine = owner if owner in APIS else self.engine
        self.names = names_in(entry) + tuple(filter(None, [text_at(entry, "root")]))
        self.context = count_at(entry, "max_model_len") or count_at(entry, "meta", "n_ctx")
        if self.api.info_route:
            info = self._read(self.api.info_route)
            if isinstance(info, dict) and "reasoning_parser" in info:
                self.reasoning_parser = text_at(info, "reasoning_parser")

    def activity(self) -> str | None:
        """A digest that changes whenever the engine does work; None if it publishes no measure of that."""
        metrics = self._read("/metrics")
        measures: list[Any] = sorted(_WORK.findall(metrics)) if isinstance(metrics, str) else []
        for load in [self.api.load] if self.engine else [api.load for api in APIS.values()]:
            if load and (not measures or (self.engine and load.beside_metrics)):
                entries = list_at(self._read(load.route), *load.path)
                measures += [[dig(entry, field) for field in load.fields] for entry in entries]
        return hashlib.sha256(ascii(measures).encode()).hexdigest()[:16] if measures else None

    def rendered(self, request: dict[str, Any], tail: int | None = 24) -> str:
        """The prompt after the chat template, or at least its last `tail` tokens."""
        body = {key: request[key] for key in request.keys() & {"model", "messages", "tools", "chat_template_kwargs"}}
        if self.api.template_route:
            return text_at(self._read(self.api.template_route, body), "prompt")
        return self.detokenize(self._tokenize(body)[-(tail or 0) :])

    def _tokenize(self, body: dict[str, Any]) -> list[int]:
        return list_at(self._read("/tokenize", body), "tokens") if self.api.tokenize_field else []

    def detokenize(self, tokens: list[int]) -> str:
        if not tokens:
            return ""
        document = self._read("/detokenize", {"model": self.model, "tokens": tokens, "skip_special_tokens": False})
        return text_at(document, "prompt") or text_at(document, "text")

    def count_tokens(self, text: str) -> int | None:
        return len(self._tokenize({"model": self.model, self.api.tokenize_field: text})) or None


def names_in(entry: Any) -> tuple[str, ...]:
    return tuple(name for name in (dig(entry, "id"), *list_at(entry, "aliases")) if name and isinstance(name, str))
