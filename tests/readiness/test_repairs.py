"""What real agents send that servers refuse or spoil, the repairs that cure it, and the cache."""

import json
import math
import os
import re
from dataclasses import replace

import pytest

from orchestrator.readiness import Expectations
from orchestrator.readiness.repairing import _fewest
from orchestrator.readiness.stages import run_probes
from orchestrator.repairs import CHAT, REPAIRS, Served, repair
from orchestrator.reports.outline import readiness_outline
from tests.readiness import features
from tests.readiness.agent_server import Answer, call, read, serving_agents
from tests.readiness.simulator import Raw, error, found
from tests.readiness.test_agents import CAPABILITY, CLIENT, calls_with, played, statuses

DEPLOYED = {"of_a_deployment": True, "with_repairs": True, "behind_gateway": True}


def repairs(readiness):
    return {one.name: (one.codes, one.clients) for one in readiness.repairs}


def test_the_probes_send_all_that_the_real_agents_were_recorded_to():
    sent, recorded = features.sent_by_the_probes(), features.recorded()
    assert recorded.keys() == set(CLIENT.values())
    assert not set().union(*recorded.values()) - features.of_requests(sent)
    for route in ("chat", "messages", "responses"):
        largest = max(
            (one["body"] for one in sent if route in one["path"]), key=lambda body: len(str(body.get("tools")))
        )
        assert len(largest["tools"]) >= 12 and len(json.dumps(largest["tools"])) > 18_000


def test_every_repair_can_be_proven_since_it_changes_some_request_of_the_probes():
    served = Served(context=65536, efforts={CHAT: ("low",)}, sees_images=True)
    sent = [(one["path"].partition("?")[0], one["body"]) for one in features.sent_by_the_probes()]
    idle = [name for name in REPAIRS if all(repair(path, body, [name], served) is body for path, body in sent)]
    # That line is sent only to a server with a cache, which this one lacks.
    assert idle == ["billing_header"]


def refusing(pattern, status=400):
    return lambda prompt: re.search(pattern, json.dumps(prompt.body)) and error(status, "Not here.")


def system_comes_first(prompt):
    return "note" in prompt.roles and error(500, "The system message must be first.")


HIGH = r'effort": "(high|max|minimal)"'
CURED = {
    "effort": ("messages", "request_rejected", refusing(HIGH)),
    "system_in_place": ("responses", "history_rejected", system_comes_first),
    "tool_references": ("messages", "history_rejected", refusing("tool_reference", 500)),
    "schema_bounds": ("chat", "request_rejected", refusing(r'"maxLength": \d{4}')),
    "schema_patterns": ("chat", "request_rejected", refusing(r'"pattern": "[^"]*\\\\S')),
    "hosted_tools": ("responses", "request_rejected", refusing("web_search")),
    "cache_hints": ("messages", "request_rejected", refusing("context_management")),
    "alternating_roles": (
        "chat",
        "history_rejected",
        lambda p: "user user" in " ".join(one["role"] for one in p.body["messages"]) and error(400, "Take turns."),
    ),
}


@pytest.mark.parametrize("name", CURED)
def test_a_bare_server_is_at_fault_and_the_repair_that_would_help_is_named(name):
    route, code, template = CURED[name]
    readiness = played(CAPABILITY[route], {"unattended": True}, template=template)
    assert (found(readiness), readiness.clients[CLIENT[route]].status) == ([f"error {code}"], "broken")
    assert repairs(readiness) == {name: ((code,), (CLIENT[route],))}
    assert f"`{name}` would cure this" in readiness.findings[0].fix
    assert f"It cures {code} for {CLIENT[route]}" in str(readiness_outline(readiness, full=False))


@pytest.mark.parametrize(
    ("require", "changes", "ended", "found_so_far"),
    [
        ("tools", {}, {"cache"}, {"effort"}),
        ("tools", {"has_proven_repairs": True}, set(), set()),
        ("tools", {"with_repairs": False}, set(), set()),
        ("messages", {"has_proven_repairs": True}, {"cache", "messages"}, {"effort"}),
    ],
)
def test_only_the_probes_that_decide_or_choose_repairs_come_first(require, changes, ended, found_so_far):
    first = []
    with serving_agents(template=refusing(HIGH)) as server:
        expected = Expectations(require=(require,), **DEPLOYED | changes)
        whole = run_probes(server.url, expected, decided=first.append)
    (so_far,) = first
    waiting = {probe.name for probe in so_far.probes if probe.summary == "An earlier probe did not pass."}
    assert so_far.ready and waiting == {"agents", "messages", "responses", "cache", "drift"} - ended
    assert (repairs(so_far).keys(), repairs(whole).keys()) == (found_so_far, {"effort"})


def test_behind_the_gateway_cured_faults_are_information_and_every_client_works():
    def template(prompt):
        spoilers = (spoil for route, _, spoil in CURED.values() if route == prompt.route)
        return next(filter(None, (spoil(prompt) for spoil in spoilers)), None)

    readiness = played("agents,messages,responses", DEPLOYED, template=template)
    assert (readiness.verdict, set(statuses(readiness).values())) == ("ready", {"works"}), readiness.findings
    assert repairs(readiness).keys() == CURED.keys()
    assert all(one.severity == "info" and "the gateway cures this" in one.fix for one in readiness.findings)
    assert readiness.served.efforts["/v1/messages"] == ("none", "low", "medium", "xhigh")


def test_an_error_that_quotes_the_request_is_not_taken_for_a_small_context():
    def template(prompt):
        quoted = {key: prompt.body.get(key) for key in ("model", "max_tokens")}
        return refusing(r'"maxLength": \d{4}')(prompt) and error(400, f"Bad tool. 'input': {quoted}")

    readiness = played("agents", {"unattended": True}, template=template)
    assert (found(readiness), list(repairs(readiness))) == (["error request_rejected"], ["schema_bounds"])


@pytest.mark.parametrize("failure", [error(502, "Bad gateway."), Raw('data: {"choices": []}\n\n')])
def test_a_shape_at_which_the_server_always_breaks_off_is_not_accepted(failure):
    def template(prompt):
        return refusing(r'"maxLength": \d{4}')(prompt) and prompt.route == "chat" and failure

    readiness = played("", {"of_a_deployment": True}, template=template)
    assert (found(readiness), statuses(readiness)["opencode"]) == (["warning server_error"], "broken")
    assert list(repairs(readiness)) == ["schema_bounds"]


def test_a_server_that_fails_on_tools_is_broken_for_open_webui():
    readiness = played("", DEPLOYED, template=lambda p: "tools" in p.body and error(500, "Tools need a flag."))
    assert [statuses(readiness)[name] for name in ("openai", "open-webui")] == ["works", "broken"]
    assert "built-in tools" in readiness.clients["open-webui"].reason


def test_a_repair_that_does_not_cure_is_not_turned_on():
    readiness = played("", DEPLOYED, template=refusing(r'"run_in|"maxItems"'))
    assert (found(readiness), readiness.repairs) == (["warning request_rejected"] * 3, ())
    assert list(statuses(readiness).values()) == ["works", "broken", "broken", "broken", "works"]


def test_nor_is_one_that_gets_a_message_accepted_and_then_lost():
    def template(prompt):
        kept = [(role, text.partition("<system>")[0]) for role, text in prompt.lines]
        return system_comes_first(prompt) or replace(prompt, lines=kept)

    readiness = played("messages", DEPLOYED | {"of_a_deployment": False}, template=template)
    assert (found(readiness), readiness.repairs) == (["error history_rejected"], ())


def test_with_repairs_off_claude_code_works_by_its_own_setting_and_codex_does_not():
    def template(prompt):
        return refusing(HIGH)(prompt) or (prompt.route == "responses" and system_comes_first(prompt))

    readiness = played("", DEPLOYED | {"with_repairs": False}, template=template)
    assert (statuses(readiness)["claude-code"], statuses(readiness)["codex"]) == ("works", "broken")
    fixes = [one.fix for one in readiness.findings if one.severity == "warning"]
    assert all("Remove `repairs: false`" in fix for fix in fixes) and "CLAUDE_CODE_EFFORT_LEVEL=medium" in str(fixes)


def test_claude_code_goes_on_without_a_system_message_that_drew_a_400():
    readiness = played("messages", template=lambda prompt: "note" in prompt.roles and error(400, "No such role."))
    assert (readiness.verdict, found(readiness)) == ("ready", ["warning history_rejected"])
    assert statuses(readiness)["claude-code"] == "works"


def test_a_field_that_no_repair_leaves_out_is_named():
    readiness = played("messages", template=refusing("adaptive"))
    assert found(readiness) == ["error request_rejected"]
    assert "always sends `thinking`" in readiness.findings[0].message


def test_a_limit_that_overflows_the_context_is_lowered():
    def template(prompt):
        too_long = prompt.body.get("max_tokens", 0) + len(prompt.text) // 4 > 65536
        return too_long and error(400, "This model's maximum context length is 65536 tokens.")

    readiness = played("", DEPLOYED, template=template)
    assert repairs(readiness) == {"output_limit": (("request_rejected",), ("claude-code", "opencode"))}
    assert (found(readiness), readiness.served.context) == (["info request_rejected"], 65536)


def beyond_the_context(prompt):
    """As vLLM, which shortens a reply to what the prompt leaves."""
    limit = prompt.body.get("max_tokens", 0)
    return limit > 65536 and error(400, f"max_tokens={limit} cannot be greater than max_model_len=65536.")


def needs_a_description(prompt):
    tools = [tool.get("function", tool) for tool in prompt.body.get("tools", ())]
    return any("description" not in tool for tool in tools if "type" not in tool) and error(500, "It is undefined.")


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("output_limit", beyond_the_context),
        ("foreign_blocks", refusing('"type": "document"')),
        ("schema_gaps", needs_a_description),
    ],
)
def test_what_a_task_meets_now_and_then_is_repaired(name, template):
    readiness = played("", DEPLOYED, template=template)
    assert list(repairs(readiness)) == [name] and {one.severity for one in readiness.findings} == {"info"}
    assert (set(statuses(readiness).values()), readiness.served.context) == ({"works"}, 65536)


def test_a_blind_model_is_told_of_a_picture_that_a_tool_has_read():
    readiness = played("messages", template=lambda prompt: "image" in prompt.roles and error(400, "No images."))
    assert (found(readiness), list(repairs(readiness))) == (["info history_rejected"], ["tool_images"])
    assert readiness.served.sees_images is False


def test_the_fewest_repairs_that_cure_are_chosen():
    assert _fewest(("a", "b", "c", "d"), lambda names: {"b", "d"} <= set(names)) == ("b", "d")
    assert _fewest(("a", "b"), lambda names: "b" in names) == ("b",)
    assert _fewest(("a", "b"), lambda names: False) == ()


# Calls


def values_with(change):
    def changed(one):
        whole = one["arguments"].endswith("}") and one["name"] in ("resize", "tag", "find_line")
        given = json.loads(one["arguments"]) if whole else {}
        return {"arguments": json.dumps({key: change(value) for key, value in given.items()})} if whole else {}

    return calls_with(changed)


trimmed = values_with(lambda value: value.strip() if isinstance(value, str) else value)
as_strings = values_with(lambda value: value if isinstance(value, str) else json.dumps(value))


def free_text_as_a_function(prompt, said):
    return "Call run_script" in prompt.text and said.but(text="", calls=[call("run_script", input="hi")], finish="call")


@pytest.mark.parametrize(
    ("route", "parser", "words", "cures"),
    [
        ("messages", trimmed, "whitespace", []),
        ("chat", lambda p, s: "$ref" in p.text and as_strings(p, s), "an object", ["schema_refs"]),
        ("chat", lambda p, s: "Call tag" in p.text and as_strings(p, s), "an array", []),
        ("responses", free_text_as_a_function, "custom_tool_call", ["custom_tools"]),
    ],
)
def test_a_call_that_the_parser_spoils(route, parser, words, cures):
    readiness = played(CAPABILITY[route], {"unattended": True}, parser=parser)
    assert (found(readiness), list(repairs(readiness))) == (["error tool_call_malformed"], cures)
    assert words in readiness.findings[0].message and statuses(readiness)[CLIENT[route]] == "broken"


@pytest.mark.parametrize(("written", "expected"), [("total += 1", []), ("  total += 1", ["error tool_call_malformed"])])
def test_the_models_own_tokens_say_who_trimmed_a_line(written, expected):
    with serving_agents(parser=trimmed) as server:
        answer = server.answer

        def with_tokens(path, body):
            reply = answer(path, body)
            if body and body.get("logprobs"):
                reply.body["choices"][0]["logprobs"] = {"content": [{"token": "find_line("}, {"token": written}]}
            return reply

        server.answer = with_tokens
        assert found(server.probe(require="agents", unattended=True)) == expected


def test_a_model_that_cannot_copy_whitespace_at_all_is_no_fault():
    sloppy = values_with(lambda value: " ".join(value.split()) if isinstance(value, str) else value)
    assert found(played("agents", {"unattended": True}, parser=sloppy)) == []


def test_a_stray_marker_beside_a_call_only_warns():
    readiness = played("agents", parser=lambda p, s: s.finish == "call" and s.but(text="</tool_call>"))
    assert (found(readiness), statuses(readiness)["opencode"]) == (["warning tool_call_malformed"], "works")


@pytest.mark.parametrize(("require", "severity"), [("agents", "error"), ("", "info")])
def test_one_answer_in_the_wrong_field_is_an_error_where_agents_are_required(require, severity):
    slips = [Answer(thought="I have heron-41, otter-86.", finish="stop")]

    def parser(prompt, said):
        is_the_one = prompt.route == "chat" and "What is in a.txt" in prompt.text and said.finish == "stop"
        return is_the_one and slips and slips.pop()

    readiness = played(require, {"of_a_deployment": True}, parser=parser)
    assert found(readiness) == [f"{severity} answer_in_reasoning"] and readiness.findings[0].seen.times == 1


# The cache


def shared_start(one, other):
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - they are no paths.


class Cache:
    """Reuses whole blocks of the longest start that a prompt shares with one of the last `holds`."""

    def __init__(self, block=16, holds=99, moves_notes=False, drops_a_block=False):
        self.block, self.holds, self.moves_notes, self.drops_a_block = block, holds, moves_notes, drops_a_block
        self.prompts, self.computed, self.read = [], 0, 0

    def cached(self, prompt):
        lines = sorted(prompt.lines, key=lambda line: line[0] != "note") if self.moves_notes else prompt.lines
        text, held = "\n".join(text for _, text in lines), self.prompts[-self.holds :] if self.holds else []
        shared = max((shared_start(text, other) // 4 for other in held), default=0)
        self.prompts.append(text)
        cached = max(shared // self.block - self.drops_a_block, 0) * self.block
        self.computed += len(text) // 4 - cached
        self.read += len(text) // 4
        return cached

    def wire(self, prompt, events):
        cached, size = self.cached(prompt), len(prompt.text) // 4
        counts = {
            "prompt_tokens_details": {"cached_tokens": cached},
            "input_tokens_details": {"cached_tokens": cached},
            "cache_read_input_tokens": cached,
            "input_tokens": size - cached if prompt.route == "messages" else size,
        }
        for event in events:
            for holder in (event, event.get("message", {}), event.get("response", {})):
                holder.get("usage", {}).update(counts)


@pytest.mark.parametrize(
    "options", [{}, {"block": 528, "drops_a_block": True}, {"block": 7936}, {"block": 7936, "drops_a_block": True}]
)
def test_a_sound_cache_passes_whatever_its_blocks(options):
    readiness = played("", DEPLOYED, wire=Cache(**options).wire)
    assert (found(readiness), readiness.repairs) == ([], ())
    assert next(probe.outcome for probe in readiness.probes if probe.name == "cache") == "passed"


@pytest.mark.parametrize("block", [16, 2096, 7936])
def test_a_reminder_that_is_moved_to_the_top_is_kept_in_place_within_the_time_allowed(block):
    cache = Cache(block, moves_notes=True)
    readiness = played("", DEPLOYED, wire=cache.wire)
    assert (found(readiness), repairs(readiness)) == (
        ["info cache_lost"],
        {"system_in_place": (("cache_lost",), ("claude-code",))},
    )
    # docs/readiness.md allows this much for reading.
    assert cache.computed < 70_000


@pytest.mark.parametrize(
    ("options", "words"),
    [({"moves_notes": True}, "system_in_place"), ({"holds": 0}, "enable-prefix-caching"), ({"holds": 2}, "more room")],
)
def test_a_lost_cache_is_a_warning_that_breaks_no_client(options, words):
    readiness = played("agents,messages", wire=Cache(**options).wire)
    assert (readiness.verdict, found(readiness)[0]) == ("ready", "warning cache_lost")
    assert words in readiness.findings[0].fix and statuses(readiness)["claude-code"] == "works"


def played_with_counters(cache, *, alone_for=math.inf):
    """The replies give no counts. After `alone_for` turns of the probe, another client's tokens count too."""
    turns = 0

    def metrics(body):
        prompts = cache.read + max(turns - alone_for, 0)
        return Raw(f"vllm:prompt_tokens_total {prompts}\nvllm:prefix_cache_hits_total {cache.read - cache.computed}\n")

    def without_details(prompt, events):
        nonlocal turns
        turns += "Session " in prompt.text
        cache.cached(read(prompt.route, prompt.body))
        size = len(prompt.text) // 4
        text = re.sub(
            r'"input_tokens": 1, "cache_read_input_tokens": \d+', f'"input_tokens": {size}', json.dumps(events)
        )
        return json.loads(text)

    return played("", {"of_a_deployment": True}, wire=without_details, routes={"/metrics": metrics})


def test_the_engines_counters_tell_where_its_replies_do_not():
    assert found(played_with_counters(Cache(moves_notes=True))) == ["warning cache_lost"]


@pytest.mark.parametrize("turns", range(7))
def test_counters_that_other_clients_move_do_not_make_a_sound_cache_look_lost(turns):
    readiness = played_with_counters(Cache(), alone_for=turns)
    assert found(readiness) == []
    assert next(probe.outcome for probe in readiness.probes if probe.name == "cache") == "skipped"


def test_a_context_that_is_too_small_is_a_finding_with_the_flag_and_the_size():
    readiness = played("", DEPLOYED, context=32768)
    (finding,) = readiness.findings
    assert (finding.code, finding.set) == ("context_lost", ("args.max-model-len=49152",))
    assert [name for name, status in statuses(readiness).items() if status == "broken"] == ["claude-code"]
