"""Tool calls as an agent meets them: in a whole loop, several at once, forced, forbidden and cut short."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from orchestrator.readiness.agents import script
from orchestrator.readiness.agents.calls import is_cut, sound_envelope
from orchestrator.readiness.agents.history import ask_with_history, check_arrival
from orchestrator.readiness.agents.player import Player
from orchestrator.readiness.conversation import Conversation, ToolCall, Turn
from orchestrator.readiness.fault import Fault
from orchestrator.readiness.finishing import first_budget
from orchestrator.readiness.probe import ATTEMPTS, Judge
from orchestrator.readiness.reading import transport_fault
from orchestrator.readiness.reply import Reply, dig, parse_json, text_at
from orchestrator.readiness.routes import CHAT, RESPONSES
from orchestrator.readiness.run import Query

MOST_TURNS, MOST_CALLS = 3, 4
CUT_AT = 40
# A model that picks one call or two at random would mislead about once in 500 runs.
_ROUNDS_OF_BOTH_PATHS = 4
_TWO_CALLS_IN_ONE = 1.7


def tool_loop(player: Player) -> None:
    """The model's own calls, ids and thoughts go back to it, until it answers."""
    conversation, fed = script.LOOP, tuple[str, ...]()
    reply = player.ask(player.request(conversation), _none_swallowed(player))
    for _ in range(MOST_TURNS - 1):
        made = [ToolCall(call.get("id", ""), call["name"], call["arguments"]) for call in reply.calls.values()]
        calls = tuple(call for call in made if call.name == script.READ["name"])[:MOST_CALLS]
        if not calls or is_cut(reply):
            return
        paths = (text_at(parse_json(call.arguments), "path").rpartition("/")[2] for call in calls)
        results = [script.FILES.get(path, "No such file.") for path in paths]
        fed += tuple(result for result in results if result in script.WORDS)
        conversation = conversation.then(
            Turn("assistant", reply.content, reply.reasoning, reply.signature, calls),
            *(Turn("tool", result, call_id=call.id) for call, result in zip(calls, results, strict=True)),
        )
        request = player.request(replace(conversation, shape="its own reply, sent back with the tools' results"))
        reply = ask_with_history(player, request)
    check_arrival(player, request, reply, fed)


def _tokens_on_calls(player: Player, request: Query, reply: Reply) -> int | None:
    run = player.probe.run
    # Another route may keep its thoughts to itself.
    unseen = player.route is not CHAT and not reply.thought and run.thinks(request.thinking)
    if unseen or is_cut(reply) or len(reply.calls) != 1 or not reply.completion_tokens:
        return None
    text = reply.reasoning + reply.content
    size = run.server.count_tokens(text) if text.strip() else 0
    return None if size is None else reply.completion_tokens - size


def _none_swallowed(player: Player) -> Judge:
    """A model may choose one call a turn, but it does not spend the tokens of two on it."""

    @cache
    def price() -> int | None:
        request = player.request(script.ONE_CALL)
        return _tokens_on_calls(player, request, player.ask(request, attempts=1))

    def judge(request: Query, reply: Reply) -> Fault | None:
        spent = _tokens_on_calls(player, request, reply)
        if spent and (one := price()) and one >= 8 and spent >= _TWO_CALLS_IN_ONE * one:
            message = f"Two calls were asked for and one came back, though {spent} tokens went on calls, at {one} each."
            return Fault("tool_call_dropped", message, reply)
        return None

    return judge


def _poorer_path(
    player: Player, conversation: Conversation, size: Callable[[Reply], int], judge: Judge | None = None
) -> tuple[Reply, Reply] | None:
    """Engines parse streams with separate code. The smaller reply and the larger, if one path always has less."""
    request, short = replace(player.request(conversation), extra={"temperature": 0}), None
    for _ in range(_ROUNDS_OF_BOTH_PATHS + 1):
        replies = {stream: player.ask(replace(request, stream=stream), judge) for stream in (True, False)}
        sizes = {stream: size(reply) for stream, reply in replies.items()}
        fewer = min(sizes, key=sizes.__getitem__)
        if not 0 < sizes[fewer] < sizes[not fewer] or short not in (None, fewer):
            return None
        short = fewer
    return replies[fewer], replies[not fewer]


def _path(reply: Reply) -> str:
    return "streamed" if dig(reply.request, "stream") else "whole"


def calls_on_both_paths(player: Player) -> None:
    if not (pair := _poorer_path(player, script.LOOP, lambda reply: len(reply.calls), _none_swallowed(player))):
        return
    fewer, more = pair
    message = (
        f"The {_path(more)} reply always has {len(more.calls)} calls, and the {_path(fewer)} one {len(fewer.calls)}."
    )
    if len({call["arguments"] for call in more.calls.values()}) <= len(fewer.calls):
        raise Fault("tool_call_malformed", f"Calls come twice. {message}", more, cause="twice")
    raise Fault("tool_call_dropped", message, fewer)


def _arguments(reply: Reply) -> int:
    given = (parse_json(call["arguments"]) for call in reply.calls.values())
    return max((len(one) for one in given if isinstance(one, dict)), default=0)


def typed(player: Player) -> None:
    """A model may leave an argument out, but not on one path alone."""
    given = _arguments(player.ask(player.request(script.TYPED)))
    if 0 < given < len(script.SEARCH["parameters"]["required"]) and (
        pair := _poorer_path(player, script.TYPED, _arguments)
    ):
        message = f"A call loses an argument in {_path(pair[0])} replies only."
        raise Fault("tool_call_malformed", message, pair[0], cause=message)


def forced(player: Player) -> None:
    """Agents leave the choice to the model, so a server may refuse this, and its grammar may derail a weak model."""
    request = player.request(script.FORCED)
    request = replace(request, max_tokens=first_budget(player.probe, request))
    reply = player.probe.send(request)
    if not reply.failure and (fault := sound_envelope(request, reply)):
        raise fault


def forbidden(player: Player) -> None:
    request = replace(player.request(script.ONE_CALL), extra={"tool_choice": "none"}, max_tokens=4 * CUT_AT)
    if (reply := player.probe.send(request)).calls:
        player.probe.note(Fault("tool_choice_ignored", "A call came back under `tool_choice: none`.", reply), "info")


def cut_short(player: Player) -> None:
    """An agent that takes half a call for a whole one writes half a file."""
    run, request = player.probe.run, player.request(script.STORY)
    budget, misleading = CUT_AT, []
    for _ in range(ATTEMPTS):
        reply = player.probe.send(replace(request, max_tokens=budget))
        if fault := transport_fault(reply):
            if reply.was_turned_down:
                break
            raise fault
        if reply.ran_out and not reply.spoke and budget == CUT_AT:
            budget += run.longest_reply
            continue
        broken = any(parse_json(call["arguments"]) is None for call in reply.calls.values())
        if reply.ran_out or not (reply.calls and (broken or reply.tokens >= budget)):
            break
        # A short story might end on the very last token, but not at two sizes.
        misleading.append(reply)
        budget += CUT_AT // 2
        if len(misleading) == 2:
            flaw = "A call that was cut off by the token limit is reported as whole"
            fault = Fault("tool_call_malformed", flaw, reply, next(iter(reply.calls.values()))["arguments"], cause=flaw)
            # Codex sets no limit.
            return player.probe.note(fault, "info" if player.route is RESPONSES else None)
    return None
