"""What an engine's log says: progress, and the cause of a failure."""

from orchestrator.diagnosis.milestones import Milestone, Stage, milestone
from orchestrator.diagnosis.verdict import diagnose

__all__ = ["Milestone", "Stage", "diagnose", "milestone"]
