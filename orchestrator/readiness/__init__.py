"""Whether a server that is up also works, and if not, the one true reason."""

from orchestrator.readiness.expectations import Expectations, expectations_for
from orchestrator.readiness.pulse import Pulse, activity_if_unwell, answers_at_all, is_answering, take_pulse
from orchestrator.readiness.stages import run_probes
from orchestrator.readiness.verdict import of_no_use

__all__ = [
    "Expectations",
    "Pulse",
    "activity_if_unwell",
    "answers_at_all",
    "expectations_for",
    "is_answering",
    "of_no_use",
    "run_probes",
    "take_pulse",
]
