"""Whether a server that is up also works, and if not, the one true reason."""

from orchestrator.readiness.expectations import Earlier, Expectations, expectations_for
from orchestrator.readiness.pulse import Pulse, activity_if_unwell, answers_at_all, described, is_answering, take_pulse
from orchestrator.readiness.spot_check import spot_check
from orchestrator.readiness.stages import run_probes
from orchestrator.readiness.traffic import Traffic, measure_traffic, read_traffic
from orchestrator.readiness.verdict import of_no_use

__all__ = [
    "Earlier",
    "Expectations",
    "Pulse",
    "Traffic",
    "activity_if_unwell",
    "answers_at_all",
    "described",
    "expectations_for",
    "is_answering",
    "measure_traffic",
    "of_no_use",
    "read_traffic",
    "run_probes",
    "spot_check",
    "take_pulse",
]
