"""What a team shares through the head: the inventory's settings in force, and the API key."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue, field_validator

from orchestrator.config.inventory import Gateway, Inventory, Node
from orchestrator.config.spec import Spec
from orchestrator.disk import state_dir
from orchestrator.model import Value
from orchestrator.records.files import load_text, load_unless_damaged, save, save_text
from orchestrator.records.keys import digest
from orchestrator.records.lock import writing_the_state
from orchestrator.records.report import SERVING
from orchestrator.records.state import load_state
from orchestrator.records.store import Record, Request, each_record

Settings = dict[str, JsonValue]
# Each laptop reaches the nodes in its own way.
SHARED = tuple(key for key in Inventory.model_fields if key not in ("version", "example", "user", "nodes"))


class Agreement(Value):
    """The team's file. The key itself lies beside it."""

    format: Literal[2] = 2
    rollout: int = 0
    """The last that a person started."""
    by: str = ""
    """Who last changed a setting."""
    settings: Settings = {}
    nodes: tuple[Node, ...] = ()
    sent: dict[str, Settings] = {}
    """By sender, what their inventory said last time. Only what they have edited since is a wish."""
    key_names: tuple[str, ...] = ()
    """Every name under which a record may hold the key."""
    past_keys: tuple[str, ...] = ()
    """Digests, so that a key that was replaced is never taken for a new one."""
    own_keys: tuple[str, ...] = ()
    """Digests of keys that single deployments had before the team had one. They keep them until the key changes."""
    may_lag: bool = Field(default=False, exclude=True)
    """A newer record than `rollout` may have changed all this."""

    @field_validator("settings")
    @classmethod
    def _make_an_inventory(cls, settings: Settings) -> Settings:
        with_settings(Inventory(version=1, nodes=()), settings)
        return settings


@dataclass(frozen=True)
class Team:
    agreement: Agreement
    key: str

    def applied_to(self, inventory: Inventory) -> Inventory:
        """The same nodes, with the settings in force."""
        return with_settings(inventory, self.agreement.settings) if self.agreement.rollout else inventory

    @property
    def gateway(self) -> Gateway | None:
        stored = self.agreement.settings.get("gateway")
        return None if stored is None else Gateway.model_validate(stored)

    @property
    def listen(self) -> str:
        return str(self.agreement.settings.get("listen", Inventory.model_fields["listen"].default))

    def in_force_for(self, spec: Spec) -> Spec:
        """A launch with today's settings, by which clients reach it."""
        return spec.model_copy(update={"inventory": self.applied_to(spec.inventory)})

    def is_a_deployments_own(self, key: str) -> bool:
        return _digest(key) in self.agreement.own_keys

    def key_for(self, running_with: str | None) -> str:
        """The key that a deployment should take, given the one that it runs with."""
        if running_with and self.is_a_deployments_own(running_with):
            return running_with
        return self.key

    def was_replaced(self, key: str) -> bool:
        return _digest(key) in self.agreement.past_keys

    def has_had(self, key: str) -> bool:
        return key == self.key_for(key) or self.was_replaced(key)

    def changed(self, **changes: object) -> "Team":
        return Team(self.agreement.model_copy(update=changes), self.key)

    def without_the_gateway(self) -> "Team":
        """Gives up the gateway's own port, until a rollout's inventory names one again."""
        no_port: Settings = {"gateway": None}
        sent = {sender: theirs | no_port for sender, theirs in self.agreement.sent.items()}
        return self.changed(settings=self.agreement.settings | no_port, sent=sent)

    def with_own_keys(self, running_with: Iterable[str]) -> "Team":
        """Lets deployments keep the keys that they run with, unless those were replaced."""
        others = [key for key in running_with if not self.has_had(key)]
        return self.changed(own_keys=(*self.agreement.own_keys, *map(_digest, others)))

    def after(self, number: int, request: Request, inventory: Inventory, secrets: Mapping[str, str]) -> "Team":
        """The team once a person's rollout has been let through, which states the newest intent."""
        old, settings = self.agreement, settings_of(inventory)
        team = self.changed(
            rollout=number,
            by=old.by if settings == old.settings else request.user,
            settings=settings,
            nodes=inventory.nodes,
            sent=old.sent | {request.sender: request.sent or settings},
            key_names=tuple(dict.fromkeys(filter(None, (*old.key_names, inventory.api_key)))),
        )
        key = inventory.key_in(secrets) or ""
        if self.was_replaced(key) or (self.key and self.has_had(key)):
            return team
        if not self.key and key:
            # It may be one that a single deployment had. The others keep theirs.
            return Team(team.agreement, key)
        replaced = (_digest(self.key), *old.own_keys) if key and self.key else ()
        return Team(team.changed(past_keys=(*old.past_keys, *replaced), own_keys=()).agreement, key)


def _digest(key: str) -> str:
    return digest(key.encode(errors="replace"))


def settings_of(inventory: Inventory) -> Settings:
    return inventory.model_dump(mode="json", include=set(SHARED))


def with_settings(inventory: Inventory, settings: Mapping[str, JsonValue]) -> Inventory:
    shared = {key: value for key in SHARED if (value := settings.get(key)) is not None}
    return Inventory.model_validate(inventory.model_dump(exclude=set(SHARED)) | shared)


def _agreement_file() -> Path:
    # It holds the digests of keys, and perhaps a webhook's token.
    return state_dir() / "secrets/team.json"


def key_file() -> Path:
    """Where the API key lies. It is plain text, so that a printed command can read it."""
    return state_dir() / "secrets/api-key"


def engine_key_file() -> Path:
    """Where the key lies that new engines are given. It is plain text too."""
    return state_dir() / "secrets/engine-key"


def load_team() -> Team:
    """Reads the team's files. Where one is lost, the newest rollout that a person started stands in."""
    agreement = load_unless_damaged(_agreement_file(), Agreement) or Agreement(may_lag=True)
    team = Team(agreement, load_text(key_file()))
    key_is_lost = bool(agreement.settings.get("api_key")) and not team.key
    if not key_is_lost and not agreement.may_lag:
        return team
    if not agreement.rollout and not any(Record(number).has_secrets for number in load_state().needed_records):
        # `uninstall` takes the secrets and leaves the records, which must not bring back the settings.
        return team
    for record, after in each_record(lambda record: _after_its_rollout(team, record)):
        if record.number <= agreement.rollout and not key_is_lost:
            break
        if after:
            return after
    return team


def _after_its_rollout(team: Team, record: Record) -> Team | None:
    request = record.request()
    # An interrupted one may never have got as far as a change.
    if not request.is_a_new_intent or record.report().verdict not in (*SERVING, "failed"):
        return None
    return team.after(record.number, request, record.spec().inventory, record.secrets())


def update_team(change: Callable[[Team], Team]) -> None:
    """Stores the team's files, with that change."""
    with writing_the_state():
        team = change(load_team())
        if team.key:
            save_text(key_file(), team.key)
        else:
            key_file().unlink(missing_ok=True)
        save(_agreement_file(), team.agreement)
