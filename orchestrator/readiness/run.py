"""One run of the probes against one server: sending, waiting, and what has been learned so far."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.ready import MOST_BUDGET, Budget
from orchestrator.engines.families import Family, family_of
from orchestrator.readiness.client import Call, Client
from orchestrator.readiness.conversation import Conversation, Turn
from orchestrator.readiness.degenerate import loop_period
from orchestrator.readiness.expectations import Expectations
from orchestrator.readiness.fault import Fault
from orchestrator.readiness.ledger import Ledger
from orchestrator.readiness.questions import KNOWN, Question
from orchestrator.readiness.reply import Reply, dig
from orchestrator.readiness.routes import CHAT, Route
from orchestrator.readiness.server import Server
from orchestrator.results import Outputs
from orchestrator.text import duration

BUSY_TIMEOUTS, SHORTEST_BUSY_WAIT = 10, 60
FIRST_REQUEST_TIMEOUTS = 5
SLOWEST_DECODING = 5
TERSE = 16
RUN_TIMEOUTS, SHORTEST_RUN = 15, 600
LOOPING_THOUGHTS_SECONDS = 120
_FULL = re.compile("queue|overload|busy|capacity|too many|slot|try again|retry", re.IGNORECASE)


@dataclass(frozen=True)
class Query:
    question: Question
    thinking: bool | None = None
    """None leaves it to the server."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    stream: bool = True
    max_tokens: int | None = None
    patience: float = 0
    """Seconds of silence to allow beyond the timeout."""
    conversation: Conversation | None = None
    """What is sent, where that is more than the question."""
    route: Route = CHAT
    most_tokens: int = 10**9
    """Its budget does not grow past this."""
    voided_by: Callable[["Query", Reply], Fault | None] = lambda request, reply: None
    """Finds that the prompt never reached the model whole. The reply's text then shows nothing, and is not judged."""


@dataclass
class Dialect:
    """The optional parts of a request that this server accepts."""

    stream: bool = True
    usage: bool = True
    switch: bool = True
    budget_key: str = "max_tokens"


class ProbeRun:
    def __init__(self, client: Client, expected: Expectations, redact: Callable[[str], str]) -> None:
        self.client = client
        self.expected = expected
        self.redact = redact
        self.server = Server(client, min(expected.token_timeout, 5), expected.model or "", expected.engine)
        self.dialect = Dialect()
        self.budget = Budget.parse(expected.budget)
        self.known = list(KNOWN)
        """The known questions that this model gets right."""
        self.answers: dict[tuple[Question, bool | None], Reply] = {}
        """Settled replies to plain requests, by question and thinking."""
        self.ledger = Ledger()
        self.calls_tools = False
        self.open_routes: set[Route] = set()
        """Those that have taken a first question."""
        self.outputs: Outputs | None = None
        self.hiccups = 0
        self.replies: list[Reply] = []
        self.most_tokens = max(self.budget.most, MOST_BUDGET) * (2 + len(expected.required_routes))
        self.most_seconds = max(RUN_TIMEOUTS * expected.token_timeout, SHORTEST_RUN)
        self._deadline = time.monotonic() + self.most_seconds
        self._last_progress = 0.0
        self._excused: dict[Call, float] = {}

    @property
    def family(self) -> Family:
        return family_of(self.expected.weights, *self.server.names, self.server.model)

    @property
    def can_switch(self) -> bool:
        # On a model with no switch, the request can still turn the parser off, and so cause the leak it looks for.
        return self.dialect.switch and (self.family.thinks != "always" or self.expected.requires("switch"))

    def thinks(self, thinking: bool | None) -> bool:
        return any(reply.thought for (_, asked), reply in list(self.answers.items()) if asked is thinking)

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies.copy())

    @property
    def longest_reply(self) -> int:
        """Of those that were streamed to their end."""
        ended = (reply for reply in self.replies.copy() if not (reply.failure or reply.ran_out))
        return max((reply.tokens for reply in ended if dig(reply.request, "stream")), default=0)

    def body(self, request: Query) -> dict[str, Any]:
        route, conversation = request.route, request.conversation
        body: dict[str, Any] = {"model": self.server.model} if self.server.model else {}
        body |= route.body(conversation or Conversation("a question", (Turn("user", request.question.text),)))
        body[self.dialect.budget_key if route is CHAT else route.budget_key] = request.max_tokens
        if request.thinking is not None:
            body["chat_template_kwargs"] = dict(self.family.on if request.thinking else self.family.off)
        if request.stream and self.dialect.stream:
            body["stream"] = True
            if self.dialect.usage and route is CHAT:
                body["stream_options"] = {"include_usage": True}
        return body | dict(request.extra)

    def send(self, path: str, body: dict[str, Any], patience: float = 0) -> Reply:
        """One exchange. It waits for as long as tokens arrive, and for a good while if the server is busy."""
        timeout = self.expected.token_timeout
        if self.tokens > self.most_tokens or time.monotonic() > self._deadline:
            return self._spent(Reply(path, body))
        give_up, pause = time.monotonic() + max(BUSY_TIMEOUTS * timeout, SHORTEST_BUSY_WAIT), 0.2
        while True:
            reply = self._wait(self.client.start(path, body, timeout), patience)
            if not (reply.status == 429 or (reply.status == 503 and _FULL.search(reply.error))):
                break
            if time.monotonic() > give_up:
                reply.failure, reply.error = "busy", f"The server kept turning requests away: {reply.error}"
                break
            self.client.cancelled.wait(pause)
            pause = min(2 * pause, 5)
        self.replies.append(reply)
        return reply

    def _spent(self, reply: Reply) -> Reply:
        what = f"{self.most_tokens} tokens" if self.tokens > self.most_tokens else duration(self.most_seconds)
        reply.fail("spent", f"The probes have used all of their {what}, so there is no verdict.")
        return reply

    def _unstreamed_seconds(self, call: Call) -> float:
        """How long a reply that shows nothing until its end may take, at the pace seen so far."""
        request = call.reply.request
        sound = [reply for reply in self.replies if not reply.failure]
        # Some servers take `stream` and answer whole all the same.
        if not sound or (dig(request, "stream") and any(reply.document is None for reply in sound)):
            return 0
        switch = dig(request, "chat_template_kwargs")
        alike = [reply.tokens for reply in sound if dig(reply.request, "chat_template_kwargs") == switch]
        if alike and max(alike) < TERSE:
            return 0
        paces = (reply.tokens / reply.seconds for reply in sound if reply.tokens >= TERSE)
        return 1.5 * call.reply.budget / min(paces, default=SLOWEST_DECODING)

    def _wait(self, call: Call, patience: float) -> Reply:
        timeout = self.expected.token_timeout
        longest = max(BUSY_TIMEOUTS * timeout, SHORTEST_BUSY_WAIT)
        # Our own requests may queue behind this one, so its allowance excuses their silence too.
        self._excused[call] = call.started + patience + self._unstreamed_seconds(call)
        # Kernels for decoding compile after the first token, so the allowance lasts for the whole reply.
        cold = self.expected.just_launched and all(reply.failure for reply in self.replies)
        compiled_by = call.started + FIRST_REQUEST_TIMEOUTS * timeout * cold
        seen: str | None = None
        looked = busy_at = checked = 0.0
        try:
            while not self.client.finished(call):
                now = time.monotonic()
                if now > self._deadline:
                    return self._spent(call.abandon())
                if call.reply.pieces:
                    self._excused[call] = call.last_token
                if now > max(call.started + timeout, checked + 0.5):
                    checked = now
                    if reply := _cut_short(call, now - call.started):
                        return reply
                quiet_since = max(self._last_progress, *self._excused.copy().values())
                if now < max(quiet_since, busy_at, looked) + timeout / 4:
                    continue
                earlier, seen, looked = seen, self.server.activity(), now
                if earlier and seen and earlier != seen:
                    busy_at = now
                if call.done.is_set() or call.last_token > now or now < compiled_by:
                    continue
                if now > max(quiet_since, busy_at) + timeout or now > quiet_since + longest:
                    return _given_up(call, now - call.last_token, busy=now < busy_at + timeout, measured=bool(seen))
            self._last_progress = time.monotonic()
            return call.reply
        finally:
            del self._excused[call]


def _cut_short(call: Call, seconds: float) -> Reply | None:
    """End a reply that has outlasted the timeout, if its tokens are no progress."""
    live = call.reply
    # Thoughts get longer, since a model sometimes works its way out of a loop.
    text = live.content or (live.reasoning if seconds > LOOPING_THOUGHTS_SECONDS else "")
    # Some servers do not count thoughts against `max_tokens`, so sound ones get more slack.
    excused = live.thought and not loop_period(live.reasoning, at_least=200)
    if live.pieces > live.budget * (2 if excused else 1) + 256:
        reply = call.abandon()
        reply.fail_as_endless()
    elif loop_period(text, at_least=200):
        reply = call.abandon()
        reply.finish_reason = "repetition"
    else:
        return None
    return reply


def _given_up(call: Call, silence: float, *, busy: bool, measured: bool) -> Reply:
    reply = call.abandon()
    what = f"The stream stalled after {reply.pieces} tokens: nothing more came" if reply.pieces else "No token came"
    if busy:
        reply.fail("busy", f"{what} in {silence:.0f} s, while the server kept working on other requests.")
    else:
        sign = "token counters and KV use stood still" if measured else "the server shows no sign of being busy"
        reply.fail("silent", f"{what} in {silence:.0f} s, and {sign}.")
    return reply
