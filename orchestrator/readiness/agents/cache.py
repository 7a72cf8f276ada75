"""Whether an agent's later turn reuses the work on its history, by the engine's own counts.

Engines cache whole blocks, some of 8,000 tokens, and may leave out the last. So the prompts grow until one is reused,
and a loss is always measured against what the same conversation got just before.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from orchestrator.findings import Severity
from orchestrator.readiness.agents import script
from orchestrator.readiness.agents.agent import FEWEST_TOKENS, Agent
from orchestrator.readiness.conversation import Conversation, ToolCall, Turn
from orchestrator.readiness.fault import Fault, Skipped
from orchestrator.readiness.probe import Probe
from orchestrator.readiness.probes.own import SLOWEST_PREFILL, tokens_per_filler
from orchestrator.readiness.questions import FILLER
from orchestrator.readiness.reading import transport_fault
from orchestrator.readiness.repairing import with_its_repairs
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.routes import MESSAGES, ROUTES, ApiRoute
from orchestrator.readiness.run import UNLIMITED, Query
from orchestrator.readiness.server import PromptCounts

_SIZES = (1_000, 9_000, 17_000)
"""Tokens of history. The second is longer than the largest known block, and the third than two."""
_CONVERSATIONS = 3
_SHARE_OF_THE_CONTEXT = 0.7
_LEAST_REUSED = 0.25
_BILLING = "x-anthropic-billing-header: cc_version=2.1.358.{0}; cc_entrypoint=cli; cch={0};"


def cache(probe: Probe) -> str:
    """Take turns in three conversations, and then add what Claude Code adds to a turn."""
    routes = [route for route in ROUTES if route in probe.run.routes_with_tools]
    if not routes:
        raise Skipped("No route takes an agent's requests.")
    first, *later = islice(cycle(routes), _CONVERSATIONS)
    leader = _shortest_that_is_reused(probe, first)
    others = [_Task(probe, route, leader.size) for route in later]
    _check_interleaved(leader, others)
    if task := next((task for task in (leader, *others) if task.route is MESSAGES), None):
        _check_addition(task, _REMINDER)
        if probe.run.expected.requires(MESSAGES.capability):
            _check_addition(task, _BILLING_LINE)
    return f"A history of {leader.size} tokens is computed once, with {_CONVERSATIONS} conversations taking turns."


class _Task:
    """One agent's conversation. It starts with a long question that no cache can hold."""

    def __init__(self, probe: Probe, route: ApiRoute, size: int) -> None:
        self.probe, self.route, self.size = probe, route, size
        filler = FILLER * int(size / tokens_per_filler(probe.run.server))
        question = Turn("user", f"Session {_nonce()}.\n{filler}\n{script.ONE_CALL.question.text}")
        self.conversation = Conversation("a later turn", (script.SYSTEM, question), (script.READ,))
        self.reply = Reply()
        self.cached: int | None = None
        """How many of the last prompt's tokens came from the cache. None if nothing tells."""
        self.needs_counters = False
        """Whether the engine's counters have told what a reply left out."""

    def query(self, conversation: Conversation) -> Query:
        agent = Agent(self.probe, self.route, repairs=self.probe.run.repairs.names(self.route))
        return replace(agent.query(conversation), max_tokens=FEWEST_TOKENS, patience=self.size / SLOWEST_PREFILL)

    def take_a_turn(self) -> None:
        if self.reply.request:
            self.conversation = _one_turn_later(self.conversation)
        self.send(self.query(self.conversation))

    def send(self, query: Query) -> None:
        """Sets `reply` and `cached`."""
        server = self.probe.run.server
        before = server.prompt_counts()
        self.reply = reply = self.probe.send(query)
        fault = transport_fault(reply)
        if fault and not reply.was_turned_down and reply.failure != "broken":
            raise fault
        self.cached = reply.cached_tokens
        if self.cached:
            self.needs_counters = False
        elif before and reply.prompt_tokens:
            self._read_the_counters(before)

    def _read_the_counters(self, before: PromptCounts) -> None:
        """They tell of the last request only if it was the only one. An unknown count must not pass for 0."""
        after = self.probe.run.server.prompt_counts()
        if after and after.read - before.read == self.reply.prompt_tokens:
            self.cached = after.cached - before.cached
            self.needs_counters |= self.cached != self.reply.cached_tokens
        elif self.needs_counters:
            raise Skipped("The replies do not say what came from the cache, and other requests moved the counters.")

    @property
    def was_reused(self) -> bool:
        """Whether some of the history was, and not only the instructions before it."""
        instructions = max((self.reply.prompt_tokens or 0) - self.size, 0)
        return (self.cached or 0) - instructions >= _LEAST_REUSED * self.size

    def loss(self, circumstance: str) -> Fault:
        counts = f"{self.cached or 0} of its {self.reply.prompt_tokens} prompt tokens came from the cache"
        return Fault("cache_lost", f"{circumstance}: {counts}.", self.reply, at_most="warning")


def _nonce() -> str:
    return f"{secrets.randbelow(10**9):09}"


def _one_turn_later(conversation: Conversation) -> Conversation:
    call = ToolCall(f"call{len(conversation.turns):05}", script.READ["name"], '{"path": "a.txt"}')
    return conversation.then(Turn("assistant", calls=(call,)), Turn("tool", "One line.", call_id=call.id))


def _shortest_that_is_reused(probe: Probe, route: ApiRoute) -> _Task:
    room = int((probe.run.server.context or UNLIMITED) * _SHARE_OF_THE_CONTEXT)
    # A server may have one context for all its requests, as llama.cpp does.
    sizes = sorted({min(_SIZES[0], room // (2 * _CONVERSATIONS)), *(min(size, room) for size in _SIZES[1:])})
    for size in sizes:
        task = _Task(probe, route, size)
        task.take_a_turn()
        task.take_a_turn()
        if task.cached is None or not task.reply.prompt_tokens:
            raise Skipped(task.reply.error or "The server does not say how much of a prompt came from its cache.")
        if task.was_reused:
            return task
    task.take_a_turn()  # Other clients may have filled the cache in between.
    if task.was_reused:
        return task
    raise task.loss("An agent's later turn is computed again from the start")


def _check_interleaved(leader: _Task, others: list[_Task]) -> None:
    """Have the others take a turn between two of the leader's, twice if need be."""
    alone = leader.cached or 0
    for _ in range(2):
        for task in (*others, leader):
            task.take_a_turn()
        # Some servers leave out a count of 0.
        if leader.reply.failure or (leader.cached or 0) >= alone / 2:
            return
    fault = leader.loss(f"With {_CONVERSATIONS} conversations taking turns, each turn is computed again")
    leader.probe.note(replace(fault, variant="interleaved", fix_key="several_conversations"))


class _Addition(NamedTuple):
    """Something that Claude Code adds to each turn, and that differs each time."""

    what: str
    added_to: Callable[[Conversation], Conversation]
    severity: Severity
    fix: str = ""


_REMINDER = _Addition(
    "a system message after a result",
    lambda so_far: _one_turn_later(so_far).then(Turn("note", f"There are {_nonce()} tokens left.")),
    "warning",
)
_BILLING_LINE = _Addition(
    "Claude Code's billing line",
    lambda so_far: replace(so_far, turns=(Turn("system", _BILLING.format(_nonce()[:5])), *so_far.turns)),
    "info",
    "Start Claude Code with CLAUDE_CODE_ATTRIBUTION_HEADER=0, as `connect` does.",
)


def _check_addition(task: _Task, addition: _Addition) -> None:
    """Check that it spoils only the end of the prompt."""
    query = task.query(addition.added_to(task.conversation))
    if _keeps_the_history(task, addition, query) is not False:
        return
    loss = task.loss(f"A turn with {addition.what} has its whole history computed again")
    fault = replace(loss, variant=addition.what, fix=addition.fix, fix_key="moved_message", at_most=addition.severity)

    def attempt(repaired: Query) -> Fault | None:
        return None if _keeps_the_history(task, addition, repaired) else fault

    sound = task.query(_one_turn_later(task.conversation))
    task.probe.note(with_its_repairs(task.probe.run, fault, query, attempt, sound=sound))


def _keeps_the_history(task: _Task, addition: _Addition, query: Query) -> bool | None:
    """None if the turn is refused, or is not reused even without the addition."""
    plain = replace(query, conversation=task.conversation)
    for _ in range(2):
        task.send(plain)
        if task.was_reused:
            break
    else:
        return None
    without = task.cached or 0
    task.send(replace(query, conversation=addition.added_to(task.conversation)))
    if task.reply.failure or not task.reply.prompt_tokens:
        return None
    return (task.cached or 0) >= without / 2
