"""Which engine a request reaches, as deployments come, go and are changed by other people."""

import pytest

from orchestrator.cluster import gateways
from orchestrator.gateway.usage import load_usage
from orchestrator.records.state import State, load_state, update_state
from orchestrator.records.store import Record
from orchestrator.results import ProbeResult, Readiness
from orchestrator.waiting import poll
from tests.free_ports import free_port
from tests.gateway import engine
from tests.gateway.clients import asking, ways_to_ask
from tests.gateway.engine import Engine
from tests.gateway.setting import GOOD, until
from tests.world import OLD, inventory_with, roll_back


def test_a_rollback_fails_no_request_and_keeps_the_present_key(site):
    site.key, results, good = "second-key", [], load_state().of("chat").current
    site.up(model="/new", rotate_key=True)
    site.while_probing = lambda: until(lambda: site.held() == 6)
    with asking(ways_to_ask(site.url, "coder", site.key), lambda _, text: results.append(text), pause=0):
        report = roll_back(good, inventory_with(**site.settings))
    assert (report.endpoint, set(results)) == (f"{site.url}/v1", {GOOD})
    assert site.ask().json()["model"] == "/old"
    assert site.request(headers={"x-api-key": "first-key"}).status_code == 401


def test_a_teammate_whose_inventory_has_no_gateway_leaves_it_as_it_is(site):
    pid, key, answers = gateways.active().pid, site.key, []

    def ask():
        answers.append(site.pool.submit(site.request, json={"model": "coder"}, headers={"x-api-key": key}))
        until(site.held)

    site.settings, site.key = {"api_key": "KEY"}, "their-own-key"
    assert not site.up(user="kim", sender="kim:1").restarted
    site.while_probing = ask
    report = site.up(model="/new", user="kim", sender="kim:1")
    assert (report.endpoint, gateways.active().pid) == (f"{site.url}/v1", pid)
    assert answers[0].result().json()["model"] == "/new"


def test_a_name_that_the_new_engine_lacks_is_not_answered_by_it(site):
    for _ in range(3):
        assert site.ask("adapter").status_code == 200
    assert [target for target, *_ in site.engine.seen].count("/v1/models") == 1
    site.up(model="/new")
    assert site.ask("/old").status_code == 404


def test_only_a_name_that_clients_have_used_is_warned_of_and_before_anything_stops(site):
    def dropped(report):
        return [finding.message for finding in report.findings if finding.code == "name_dropped"]

    site.up(aliases=("coder", "writer"))
    assert site.ask("chat").status_code == site.ask("coder").status_code == 200
    until(lambda: len(load_usage().last_asked) == 2)
    assert dropped(site.up()) == []
    report = site.up("next", "/new", aliases=())
    assert dropped(report) == ["Clients that ask for chat or coder will get 404: next has other names."]
    events = Record(report.number).events_file.read_text()
    assert events.index("will get 404") < events.index('"evict"')


@pytest.mark.parametrize("verdict", ["ready", "not_ready"])
def test_default_does_not_go_to_a_model_that_the_probes_found_to_embed(site, verdict):
    site.engines["vectors"] = Engine(free_port())
    embeds = ProbeResult(name="embed", outcome="passed", required=True, summary="")
    site.run_probes = lambda url, *_, **__: Readiness(verdict=verdict, url=url, probes=(embeds,))
    site.up("vectors", "/vectors", aliases=(), engine="vectors", alongside=True, accept=True)
    # As if it had a GPU to itself. The report, which is written after the verdict, is not what tells.
    update_state(State.changed, "vectors", alongside=False)
    (Record(load_state().of("vectors").current).folder / "report.json").unlink()
    assert site.ask("default").json()["model"] == "/old"


def test_requests_wait_for_a_rollout_that_is_still_downloading(site):
    stage, answers = site.stage, []

    def download(*given, **options):
        answers.append(site.pool.submit(site.ask))
        until(lambda: site.held() or answers[0].done())
        return stage(*given, **options)

    site.stage = download
    site.crash()
    site.up(model="/new")
    assert GOOD in answers[0].result().text


def test_health_and_metrics_tell_a_drain_from_a_death_that_no_request_has_met(site):
    seen = []
    site.while_probing = lambda: seen.append(site.state())
    with site.connection(words=9000, stream=True):
        until(lambda: site.engine.busy)
        swap = site.pool.submit(site.up, restart=True)
        until(lambda: site.state() == {"chat": "draining"})
    assert (swap.result().verdict, seen) == ("ready", [{"chat": "loading"}])
    # The made-up node can finish a whole swap between two of the gateway's refreshes.
    until(lambda: site.health() == 200)
    site.crash()
    assert (site.state(), site.health()) == ({"chat": "broken"}, 503)


def test_records_are_not_read_again_while_nothing_changes(site):
    """A record with large mods takes long to parse, and every stream would wait meanwhile."""
    assert site.ask().status_code == 200
    (Record(1).folder / "spec.json").write_text("")
    assert not poll(lambda: site.ask().status_code != 200, deadline=6, every=0.5)


def test_a_page_that_is_not_metrics_does_not_spoil_the_scrape(site, monkeypatch):
    monkeypatch.setattr(engine, "METRICS", "Not found\nbody { margin: 0 } p\n")
    assert site.state() == {OLD.name: "serving"}
