"""What an engine is told about a rank, and what it must answer."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue

FlagValue = bool | str | list[JsonValue] | dict[str, JsonValue]
Args = dict[str, FlagValue]
"""Keys are flags without `--` and with dashes; a short flag keeps its one dash (`-tp`)."""


@dataclass(frozen=True)
class Seat:
    """One rank's place in a deployment."""

    role: str
    index: int
    count: int
    """The nodes of this server."""
    address: str
    head_address: str
    rendezvous_port: int
    host: str
    port: int
    model: str
    args: Args
    folder: str
    """The rank's files, as the rank sees them."""
    has_key: bool = False
    on_ray: bool = False


@dataclass(frozen=True)
class Engine:
    command: Callable[[Seat], list[str]]
    environment: Callable[[Seat], dict[str, str]]
    name_flag: str
    """The flag that sets the model's name in the API."""
    memory_flag: str | None = None
    """The flag that sets its share of the GPU's memory."""
    defaults: Args = field(default_factory=dict)
    """Flags that the product relies on, unless the recipe sets them."""
    key_variable: str | None = None
    """Where it reads the API key, if from the environment."""
    key_files: Callable[[str], Mapping[str, str]] = lambda key: {}
    """Otherwise, private files that carry the key, by name in the rank's `secrets` folder."""


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def dashed(key: str) -> str:
    return key if key.startswith("-") else f"--{key}"


def argparse_words(args: Mapping[str, FlagValue], can_negate: Callable[[str], bool] = lambda key: False) -> list[str]:
    words: list[str] = []
    for key, value in args.items():
        if isinstance(value, bool):
            words += [dashed(key)] if value else [f"--no-{key}"] if can_negate(key) else []
        elif isinstance(value, list):
            words += [dashed(key), *map(as_text, value)]
        elif as_text(value).startswith("-") or "." in key:
            # Apart from its flag, argparse would take such a value for another flag.
            words.append(f"{dashed(key)}={as_text(value)}")
        else:
            words += [dashed(key), as_text(value)]
    return words
