"""From what each probe found to one verdict, with one finding for each cause."""

from collections.abc import Iterable, Sequence
from typing import Literal

from orchestrator.findings import SEVERITIES, Finding, errors_in
from orchestrator.readiness.advice import ADVICE
from orchestrator.results import ProbeResult, Readiness

_MISROUTED = ("reasoning_dropped", "answer_in_reasoning", "stream_mismatch")
_EXPLAINED_BY = {
    "thinking_default_wrong": _MISROUTED,
    "thinking_switch_ignored": (*_MISROUTED, "thinking_default_wrong"),
    "schema_suppresses_reasoning": (*_MISROUTED, "reasoning_leaked"),
    "reasoning_budget_ignored": ("reasoning_leaked",),
    "tool_call_missing": _MISROUTED,
}
_BASIC_PROBES = ("identity", "answers", "embed", "rerank", "survival")
_FATAL_IN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("unreachable", "generation_hung", "server_error", "wrong_answer"), _BASIC_PROBES),
    "garbage_output": (*_BASIC_PROBES, "thinking", "concurrent"),
}


def distil(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The gravest first, each fault once, and none that another explains."""
    codes = list(ADVICE)
    kept: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda found: (SEVERITIES.index(found.severity), codes.index(found.code))):
        # Two rejections are two causes, with two fixes.
        key = finding.code, finding.probe if finding.code == "request_rejected" else ""
        if not any((cause, "") in kept for cause in _EXPLAINED_BY.get(finding.code, ())):
            kept.setdefault(key, finding)
    return tuple(kept.values())


def verdict_of(
    findings: Sequence[Finding], probes: Sequence[ProbeResult]
) -> Literal["ready", "not_ready", "inconclusive"]:
    if errors_in(findings):
        return "not_ready"
    return "ready" if all(probe.outcome == "passed" for probe in probes if probe.required) else "inconclusive"


def of_no_use(readiness: Readiness) -> bool:
    """Whether no client can be served, so that a restart, which is a second cold start, is worth its price."""
    return any(finding.probe in _FATAL_IN.get(finding.code, ()) for finding in errors_in(readiness.findings))
