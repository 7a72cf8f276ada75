"""Who may connect, and with what key. That is the newest intent, never part of what a rollout replays."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from orchestrator.config.inventory import Inventory
from orchestrator.errors import Refusal
from orchestrator.findings import Finding
from orchestrator.records.state import State
from orchestrator.records.store import Record
from orchestrator.records.team import Team


def unattended(inventory: Inventory, team: Team, latest: Record) -> tuple[Inventory, dict[str, str]]:
    """For a relaunch in place of `latest`. It may close a server further, but opens none that `latest` kept closed."""
    then, secrets = latest.spec().inventory, latest.secrets()
    now = team.applied_to(inventory)
    listen = then.listen if then.listens_on_loopback and not now.gateway else now.listen
    now = now.model_copy(update={"listen": listen, "api_key": now.api_key or then.api_key})
    own = then.key_in(secrets)
    known = {now.api_key: (team.key or own) if team.is_stored else (own or team.key)}
    with suppress(Refusal):
        known |= {name: Record(team.agreement.rollout).secrets().get(name) for name in now.hook_secrets}
    return now, {name: value for name, value in known.items() if name and value}


def opened(before: Inventory, now: Inventory) -> Iterator[Finding]:
    ways = {
        f"listens on {now.listen}": before.listens_on_loopback and not now.listens_on_loopback,
        "asks for no API key": before.api_key and not now.api_key,
    }
    if how := " and ".join(way for way, holds in ways.items() if holds):
        message = f"Your inventory opens the server, for the whole team: from now on it {how}."
        yield Finding(code="access_opened", severity="warning", message=message)


def outdated(state: State, team: Team) -> Mapping[str, str]:
    """The deployments that let in someone other than the team now means to, each with what differs."""
    found = {}
    for name in state.wanted:
        with suppress(Refusal):
            record = Record(state.of(name).current or 0)
            spec = record.spec()
            then, now = spec.engine_inventory, spec.model_copy(update={"inventory": team.applied_to(spec.inventory)})
            if (then.key_in(record.secrets()) or "") != team.key:
                found[name] = "takes an earlier API key" if then.api_key else "asks for no API key"
            elif then.listen != now.engine_inventory.listen:
                found[name] = f"still listens on {then.listen}"
            elif spec.engine_port != now.engine_port:
                found[name] = f"still listens on port {spec.engine_port}"
    return found


def warnings(state: State, team: Team) -> Iterator[Finding]:
    for name, how in outdated(state, team).items():
        deployment = state.of(name)
        again = f"rollback {deployment.current}" if deployment.current == deployment.last_good else f"up {name}"
        fix = f"To restart it with the present settings: `orchestrate {again}`"
        yield Finding(code="access_outdated", severity="warning", message=f"{name} {how}.", fix=fix)
