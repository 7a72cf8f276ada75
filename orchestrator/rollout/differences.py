"""Why running ranks cannot stay: what differs between their spec and a new one. No I/O."""

import json
from collections.abc import Mapping

from orchestrator.config.spec import Pins, Spec
from orchestrator.planning.ranks import NO_RESTART_NEEDED


def differences(old: Spec, old_secrets: Mapping[str, str], new: Spec, secrets: Mapping[str, str]) -> list[str]:
    before, after = _launched(old, old_secrets), _launched(new, secrets)
    names = [name for name in after | before if json.dumps(before.get(name)) != json.dumps(after.get(name))]
    return list(dict.fromkeys([*names, *(["the weights"] if changed_weights(old.pins, new.pins) else [])]))


def changed_weights(old: Pins, new: Pins) -> list[str]:
    """The models whose files are known to hold something else now."""
    return [name for name, digest in new.digests.items() if old.digests.get(name, digest) != digest]


def _launched(spec: Spec, secrets: Mapping[str, str]) -> dict[str, object]:
    """By the name that a user knows it by. Recipe keys are spelled as `--set` takes them."""
    named: dict[str, object] = {}
    for key, value in spec.recipe.model_dump(mode="json", exclude=NO_RESTART_NEEDED, exclude_defaults=True).items():
        named |= (
            {f"{key}.{part}": inner for part, inner in value.items()}
            if value and isinstance(value, dict)
            else {key: value}
        )
    stored, key_name = spec.model_dump(mode="json", include={"mods", "patches", "pins"}), spec.inventory.api_key
    return named | {
        "the nodes": [(node.name, node.interconnect) for node in spec.nodes],
        "listen": spec.engine_inventory.listen,
        "port": spec.engine_port,
        "the API key": key_name and (key_name, secrets.get(key_name)),
        **{f"the secret {name}": secrets.get(name) for name in spec.recipe.secrets},
        "the mods": stored["mods"],
        "the patches": stored["patches"],
        "the image": sorted(set(spec.pins.images.values())),
        "the weights": (spec.pins.revision, sorted({weights.path for weights in spec.pins.weights.values()})),
    }
