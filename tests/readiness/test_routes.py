"""Each route's reader, on any events and on any cut of a sound stream."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.readiness.agents import multibyte, script
from orchestrator.readiness.reply import Reply
from orchestrator.readiness.routes import ROUTES
from orchestrator.readiness.transcript import exchange_of
from orchestrator.readiness.wire import read_body
from tests.readiness import agent_server

RENDER = dict(zip(ROUTES, (agent_server.as_chat, agent_server.as_message, agent_server.as_response), strict=True))
KEYS = ["index", "delta", "item", "type", "content_block", "message", "usage", "response", "output", "content", "text"]
KINDS = ["tool_use", "text", "function_call", "message", "reasoning", "input_json_delta", "text_delta"]
EVENTS = [
    *(f"message_{what}" for what in ("start", "delta", "stop")),
    *(f"content_block_{what}" for what in ("start", "delta", "stop")),
    *(f"response.{what}" for what in ("created", "output_item.added", "output_item.done", "completed", "failed")),
    *(f"response.{what}.delta" for what in ("output_text", "reasoning_text", "function_call_arguments")),
]
VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(KINDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
)
each_route = pytest.mark.parametrize("route", ROUTES, ids=str)


def read(route, chunks):
    reply = Reply(route.path, {route.budget_key: 10_000}, status=200)
    read_body(reply, iter(chunks), lambda: None)
    return reply


@each_route
@given(st.text(max_size=20), st.text(max_size=20), st.lists(st.text(max_size=9), max_size=3), st.integers(1, 99))
def test_a_reply_reads_the_same_whole_and_streamed(route, text, thought, paths, size):
    calls = [agent_server.call("read_file", path=path) for path in paths]
    said = agent_server.Answer(text, thought, calls, "call" if calls else "stop")
    stream = "".join(map(agent_server.framed, RENDER[route](said, 7, True))).encode()
    for chunks in (
        [stream[start : start + size] for start in range(0, len(stream), size)],
        [json.dumps(RENDER[route](said, 7, False)).encode()],
    ):
        reply = read(route, chunks)
        assert (reply.failure, reply.flaws, reply.content, reply.reasoning) == (None, [], text, thought)
        assert [json.loads(call["arguments"])["path"] for call in reply.calls.values()] == paths
        assert (reply.prompt_tokens, reply.finish_reason) == (7, "tool_calls" if calls else "stop")


@each_route
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.dictionaries(st.sampled_from(KEYS), VALUES)), max_size=6))
def test_events_of_any_shape_can_be_read_and_recorded(route, events):
    first = {"type": "response.created" if "responses" in route.path else "message_start"}
    stream = map(agent_server.framed, [first, *(fields | {"type": kind} for kind, fields in events)])
    assert exchange_of(read(route, ["".join(stream).encode()]), str).status == 200


@each_route
@pytest.mark.parametrize("conversation", [script.EARLIER, script.RESULTS, script.NOTED], ids=lambda one: one.shape)
def test_every_route_says_all_of_a_conversation(route, conversation):
    prompt = agent_server.read("", route.body(conversation))
    assert all(part in prompt.text for turn in conversation.turns for part in turn.text.split("\n"))
    assert prompt.roles.count("call") == sum(len(turn.calls) for turn in conversation.turns)


@given(st.text(max_size=30), st.integers(0, len(script.KOREAN) - 1), st.integers(1, 3))
def test_damage_is_a_right_copy_with_broken_characters(around, place, marks):
    assert multibyte.damage_in(f"{around} {script.FOREIGN}.") is None
    spoilt = script.KOREAN[:place] + "\ufffd" * marks + script.KOREAN[place + 1 :]
    assert bool(multibyte.damage_in(f"{around}: {spoilt}")) == (script.KOREAN[place] != " ")
