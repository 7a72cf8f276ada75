"""What an engine's log says: progress, and the cause of a failure."""

from orchestrator.diagnosis.milestones import Milestone, Stage, milestone
from orchestrator.diagnosis.verdict import diagnose, is_consequence, lost_a_peer

__all__ = ["Milestone", "Stage", "diagnose", "is_consequence", "lost_a_peer", "milestone"]
