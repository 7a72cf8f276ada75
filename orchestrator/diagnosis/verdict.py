"""Weighs the clues of every rank's log against each other, and names the root cause first."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from orchestrator.diagnosis.reader import read_lines
from orchestrator.diagnosis.scan import scan
from orchestrator.diagnosis.story import Boot, Clue, Story
from orchestrator.findings import Finding, Severity

_NO_NODES: Mapping[str, str] = MappingProxyType({})
_MOST_CAUSES = 5

_GUARD, _CAUSE, _ROOT, _EXCEPTION, _SYMPTOM, _LATE_EXCEPTION, _WAIT, _ECHO, _SUSPECT, _AFTERMATH = range(10)
_TIERS = {"symptom": _SYMPTOM, "wait": _WAIT, "echo": _ECHO, "suspect": _SUSPECT, "aftermath": _AFTERMATH}


class _Candidate(NamedTuple):
    order: tuple[int, ...]
    tier: int
    clue: Clue
    story: Story


def diagnose(
    logs: Mapping[str, Path], *, failed: bool = False, node_of: Mapping[str, str] = _NO_NODES
) -> list[Finding]:
    """The root cause first, then other causes, then warnings.

    `logs` is keyed by rank or node. `failed` says that a rank is known to have died or hung, so the best exception is
    wanted even where the logs alone prove nothing. `node_of` names the addresses in lines that Ray relayed.
    """
    stories = []
    for name, path in logs.items():
        with path.open("rb") as stream:
            stories += scan(read_lines(stream, str(path)), name)
    return judge(stories, failed=failed, node_of=node_of)


def judge(stories: Sequence[Story], *, failed: bool = False, node_of: Mapping[str, str] = _NO_NODES) -> list[Finding]:
    def finding(clue: Clue, story: Story, severity: Severity) -> Finding:
        return _finding(clue, node_of.get(clue.address, clue.address) or story.name, severity)

    boots = [(story, story.first_failure or story.boot) for story in stories]
    served = any(story.boot.ready for story in stories)
    # Ranks other than the head never say that they are ready, so a head that is well vouches for them.
    proven = any(boot.failed and (boot.dead or boot.ready or not served or _has_cause(boot)) for _, boot in boots)
    findings = [finding(one.clue, one.story, "error") for one in _causes(_ranked(boots) if failed or proven else [])]
    for story in stories:
        if not findings and not served and (stall := story.boot.stall) and stall.number == story.last_line:
            # A caller that saw the end knows whether the rank hung or was killed, which the log cannot say.
            findings.append(finding(stall, story, "warning" if failed else "error"))
    for story in stories:
        if story.first_failure:
            findings.append(_restart_loop(story))
        for one in _ranked([(story, story.survived)])[:1] if story.survived else []:
            meaning = "This ended an earlier start. A later one came up."
            findings.append(finding(one.clue, story, "warning").model_copy(update={"meaning": meaning}))
        warnings = (story.first_failure.warnings if story.first_failure else {}) | story.boot.warnings
        findings += [finding(clue, story, "warning") for clue in warnings.values()]
    distinct: dict[tuple[str, str], Finding] = {}
    for each in findings:
        distinct.setdefault((each.code, each.node if each.severity == "error" else ""), each)
    return list(distinct.values())


def _causes(ranked: Sequence[_Candidate]) -> list[_Candidate]:
    """The best candidate, and any other certain cause of the same start."""
    chosen = list(ranked[:1])
    for one in ranked[1:]:
        # Ray prints an error of the head's own worker twice: with its address, and without.
        again = not one.clue.address and any(
            old.story is one.story and old.clue.signature is one.clue.signature for old in chosen
        )
        if one.tier <= _CAUSE and one.order[0] == ranked[0].order[0] and not again:
            chosen.append(one)
    return chosen[:_MOST_CAUSES]


def unfinished(stories: Sequence[Story]) -> list[Finding]:
    """For logs that show neither a failure nor a server: how far each got."""
    if any(story.boot.ready for story in stories):
        return []
    return [
        Finding(
            code="log_ends_early",
            severity="info",
            node=story.name,
            message=f"The log ends with no error, at: {reached.stage} {reached.detail}".strip() + ".",
            meaning="The server is still loading, or this rank is a worker, or it was killed or its host froze.",
            fix="If it is gone, pass the other nodes' logs too, and the kernel's: journalctl -k -b -1 after a reboot.",
        )
        for story in stories
        if (reached := story.boot.milestone) and not story.boot.stopping
    ]


def _has_cause(boot: Boot) -> bool:
    return any(clue.kind == "cause" or clue.in_worker for clue in boot.clues.values())


def _ranked(boots: Sequence[tuple[Story, Boot]]) -> list[_Candidate]:
    candidates = [
        # Clocks differ and Ray relays lines late, so position counts only within one log.
        _Candidate(
            (boot.retry, tier, clue.kind == "exception" and not clue.fatal, index, clue.number), tier, clue, story
        )
        for index, (story, boot) in enumerate(boots)
        for tier, clue in _tiers(boot)
    ]
    return sorted(candidates, key=lambda candidate: candidate.order)


def _tiers(boot: Boot) -> Iterator[tuple[int, Clue]]:
    clues = list(boot.clues.values())
    after_cause = after_symptom = False
    for clue in clues:
        if clue.kind == "cause":
            guard = clue.signature and clue.signature.code == "memory_guard" and not after_cause
            yield _GUARD if guard else _CAUSE, clue
        elif clue.kind != "exception":
            yield _TIERS[clue.kind], clue
        elif boot.dead and not clue.fatal and any(other.fatal and other.kind == "exception" for other in clues):
            yield _LATE_EXCEPTION, clue
        elif clue.signature or clue.in_worker:
            yield _ROOT, clue
        else:
            yield _LATE_EXCEPTION if after_symptom else _EXCEPTION, clue
        after_cause = after_cause or clue.kind == "cause"
        after_symptom = after_symptom or clue.kind == "symptom"
    if boot.stall and boot.stall.kind == "suspect":
        yield _SUSPECT, boot.stall


def _finding(clue: Clue, node: str, severity: Severity) -> Finding:
    if signature := clue.signature:
        return Finding(
            code=signature.code,
            severity=severity,
            message=signature.message.format(*clue.captured),
            fix=signature.fix,
            look_alike=signature.look_alike,
            node=node,
            evidence=clue.line,
        )
    exception = clue.line[clue.raised.column :].strip() if clue.raised else clue.line
    tail = clue.raised.trace.tail if clue.raised else ()
    place = next((text.strip() for text in reversed(tail) if text.lstrip().startswith("File ")), "")
    meaning = (
        "No signature knows this error; it is the first one that does not follow from another.",
        place and f"Raised at {place.removeprefix('File ')}.",
        clue.surfaced_as and f"It surfaced as {clue.surfaced_as}",
    )
    return Finding(
        code="engine_exception",
        severity=severity,
        message=f"The engine raised {exception[:300]}{'...' if len(exception) > 300 else ''}",
        meaning=" ".join(filter(None, meaning)),
        fix="Read the traceback above this line, and search the engine's issues for the error with the model's name.",
        node=node,
        evidence=clue.line,
    )


def _restart_loop(story: Story) -> Finding:
    restarts = story.boot.retry - (story.first_failure.retry if story.first_failure else 0)
    return Finding(
        code="restart_loop",
        severity="warning",
        node=story.name,
        message=f"The server was started {restarts} more time{'s' * (restarts != 1)} and has not come up.",
        meaning="Later starts often fail on what the first left behind, so the first failure is the one reported.",
        fix="Remove the container's restart policy, and restart every rank together.",
    )
