"""A recipe's `ready:` section: what the server must prove."""

from typing import Literal

from orchestrator.config.values import Duration, Section


class Ready(Section):
    timeout: Duration = 1800
    """How long the model may take to load."""
    thinking: Literal["on", "off"] | None = None
    """Whether a request that says nothing about thinking should think."""
    require: tuple[Literal["schema", "tools", "switch"], ...] = ()
    """Capabilities whose faults are errors rather than warnings."""
