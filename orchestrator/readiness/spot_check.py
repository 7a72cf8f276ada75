"""The known questions alone, for a server that passed them once and has served since."""

from orchestrator.readiness.expectations import Expectations
from orchestrator.readiness.pulse import GLANCE
from orchestrator.readiness.stages import run_probes
from orchestrator.readiness.traffic import read_traffic
from orchestrator.readiness.verdict import of_no_use

# Room for a thought, for a model that cannot be told to skip it. On a busy server, only room for an answer.
IDLE_TOKENS, BUSY_TOKENS = 512, 32
_NONSENSE = ("garbage_output", "wrong_answer")


def spot_check(url: str, expectations: Expectations, api_key: str | None, timeout: float) -> str | None:
    """The code of the nonsense that it answers; empty if it answers rightly, and None if that stays open."""
    tokens = BUSY_TOKENS if read_traffic(url, api_key, GLANCE).under_way else IDLE_TOKENS
    brief = {"only_answers": True, "budget": f"{tokens}:{tokens}", "token_timeout": timeout}
    result = run_probes(url, expectations.model_copy(update=brief), api_key=api_key)
    if of_no_use(result) and result.findings[0].code in _NONSENSE:
        return result.findings[0].code
    return "" if result.ready else None
