"""One shape for everything that a probe, a pre-flight check or a log can find."""

from collections.abc import Callable, Iterable
from typing import Literal, Self, get_args

from pydantic import Field

from orchestrator.errors import OrchestrateError
from orchestrator.model import Value

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""The gravest first."""


class Seen(Value):
    times: int
    of: int


class Finding(Value):
    code: str
    severity: Severity
    message: str
    """What was seen."""
    fix: str = ""
    probe: str = ""
    node: str = ""
    meaning: str = ""
    look_alike: str = ""
    """What it does not mean, where another fault looks the same."""
    evidence: str = ""
    """The whole log line that shows it."""
    curl: str = ""
    seen: Seen | None = Field(default=None, exclude_if=lambda seen: seen is None)
    """Where only some replies showed it."""

    @classmethod
    def from_error(cls, error: OrchestrateError) -> Self:
        return cls(code=error.code, severity="error", message=error.message, fix=error.fix, node=error.node)

    def as_warning(self) -> Self:
        return self.model_copy(update={"severity": "warning"})

    def redacted(self, redact: Callable[[str], str]) -> Self:
        return self.model_copy(update={name: redact(getattr(self, name)) for name in ("message", "fix", "evidence")})


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]
