"""Two things that look like a broken server and are not: a first request that compiles, and blanks under a schema."""

import itertools
import time

import pytest

from orchestrator.readiness import Expectations
from orchestrator.readiness.stages import run_probes
from orchestrator.readiness.verdict import of_no_use
from tests.readiness.simulator import Raw, Said, event, found, probed, simulate

# As SmolLM3-3B wrote it on vLLM 0.32.
BLANKS = '{\r\n"city": "Paris"\r\n\r\n\r\n\n' + "\r\n\n" * 660


def blank(field, times=None):
    tries = itertools.count()

    def behave(asked, said):
        runs_away = asked.schema and (times is None or next(tries) < times)
        return Said(**{field: BLANKS}, finish="length", hidden_tokens=asked.budget - 4) if runs_away else said

    return behave


@pytest.mark.parametrize("field", ["content", "reasoning"])
def test_whitespace_under_a_schema_has_its_own_name_and_raises_no_budget(field):
    with simulate(blank(field)) as server:
        readiness = server.probe(require=["schema"])
    assert found(readiness) == ["error whitespace_runaway"] and not of_no_use(readiness)
    assert "{backend: xgrammar, disable_any_whitespace: true}" in readiness.findings[0].fix
    assert ("reasoning field" in readiness.findings[0].message) == (field == "reasoning")
    assert max(asked.budget for asked in server.asked) == 1024


def test_whitespace_in_one_try_of_several_is_a_warning():
    readiness = probed(blank("content", times=1), require=["schema"], server={"engine": "sglang"})
    assert (readiness.verdict, found(readiness)) == ("ready", ["warning whitespace_runaway"])
    assert "--constrained-json-disable-any-whitespace" in readiness.findings[0].fix


def test_whitespace_with_no_schema_is_still_garbage():
    assert found(probed(lambda asked, said: Said(BLANKS, finish="length"))) == ["error garbage_output"]


def held(number, seconds, *, after_a_token=False):
    def stream():
        yield event({"content": " "}) if after_a_token else event({"role": "assistant"})
        time.sleep(seconds)
        yield event({"content": "9"}, "stop")

    def behave(asked, said):
        return Raw(stream(), headers={"Content-Type": "text/event-stream"}) if asked.number in number else said

    return behave


@pytest.mark.parametrize(
    ("behave", "just_launched", "hung"),
    [
        (held([1], 3), True, False),
        (held([1], 3, after_a_token=True), True, False),
        (held([1], 3), False, True),
        (held([1], 60), True, True),
    ],
)
def test_only_a_fresh_launchs_first_request_may_outlast_the_timeout(behave, just_launched, hung):
    with simulate(behave) as server:
        readiness = run_probes(server.url, Expectations(token_timeout=1.5, just_launched=just_launched))
    assert ("error generation_hung" in found(readiness)) == hung
