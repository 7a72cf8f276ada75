"""The test lab: real nodes and real engines on one small machine. See docs/lab.md."""

from .cache import LabError
from .hardware import GIB
from .lab import Lab, is_running
from .shell import wait_for

__all__ = ["GIB", "Lab", "LabError", "is_running", "wait_for"]
