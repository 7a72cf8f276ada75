"""Who needs each thing that takes a node's disk. In doubt, a thing is needed. No I/O."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.config.models import cache_folder
from orchestrator.config.spec import Spec
from orchestrator.planning.ranks import cache_name

Kind = Literal["weights", "image", "cache"]
_NAMES_NOTHING_STORED = {"description", "engine", "nodes", "ready", "waive"}


@dataclass(frozen=True)
class Thing:
    kind: Kind
    name: str
    size: int
    used: float | None = None
    identity: str = ""
    """Equal where two nodes see one copy, as on a network share."""
    paths: Sequence[str] = ()
    """With no link above them."""
    links: Sequence[str] = ()
    """Where its links lead, outside itself."""
    shared: Sequence[str] = ()
    """Its files in the store that the repositories of a Hugging Face cache have in common."""
    image: str = ""
    tags: Sequence[str] = ()

    def is_called(self, name: str) -> bool:
        known = {self.name, self.image, self.image.rpartition(":")[2][:12], *self.tags, *self.paths} - {""}
        return name.rstrip("/") in known or f"{name}:latest" in self.tags

    def holds(self, path: str) -> bool:
        return path in self.shared or any(_within(path, own) for own in self.paths)


@dataclass(frozen=True)
class User:
    """A process, a container or a recorded rollout."""

    who: str
    words: Sequence[str] = ()
    paths: Sequence[str] = ()
    images: Sequence[str] = ()
    caches: Sequence[str] = ()
    sees: Sequence[str] = ()
    """The mounts of somebody's container that has a GPU."""


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def paths_of(spec: Spec, node: str) -> list[str]:
    recipe, weights = spec.recipe, spec.pins.weights.get(node)
    volumes = [volume.partition(":")[0] for volume in (recipe.container.volumes if recipe.container else ())]
    named = [recipe.model, *volumes, *_texts(recipe.args), *((weights.path, *weights.mounts) if weights else ())]
    return [path for path in named if path.startswith(("/", "~/"))]


def rollout_as_user(who: str, spec: Spec, node: str, paths: Sequence[str]) -> User:
    """It needs whatever its recipe names anywhere: in a flag, a JSON value, a variable or a script."""
    if node not in spec.pins.weights.keys() | {one.name for one in spec.nodes}:
        return User(who)
    image = spec.pins.images.get(node, spec.recipe.image)
    words = list(_texts(spec.recipe.model_dump(mode="json", exclude=_NAMES_NOTHING_STORED, exclude_defaults=True)))
    return User(who, words, paths, [image] if image else [], [cache_name(spec, node)])


def names(user: User, thing: Thing) -> bool:
    """A container knows a folder by another path, so the last part of the path is enough."""
    if thing.kind != "weights":
        return False
    spellings = [f"/{posixpath.basename(thing.name)}"]
    if not thing.name.startswith("/"):
        spellings = [thing.name, cache_folder(thing.name)]
    pattern = rf"(?:{'|'.join(map(re.escape, spellings))})(?![\w.-])"
    return bool(re.search(pattern, "\n".join(user.words), re.IGNORECASE))


def used_by(user: User, things: Sequence[Thing]) -> list[Thing]:
    used = [
        thing
        for thing in things
        if names(user, thing)
        or any(map(thing.holds, user.paths))
        or (thing.kind == "image" and any(map(thing.is_called, user.images)))
        or (thing.kind == "cache" and thing.name in user.caches)
    ]
    if not any(thing.kind == "weights" for thing in used):
        # Nothing tells which model it runs, so it may be any that it can see.
        visible = (thing for thing in things if thing.kind == "weights")
        used += [thing for thing in visible if any(_within(thing.paths[0], mount) for mount in user.sees)]
    links = [link for thing in used for link in thing.links]
    return [thing for thing in things if thing in used or any(map(thing.holds, links))]
