"""Saves a run, and resumes it on any mesh."""

from megattn.training.checkpoints.series import Checkpoints
from megattn.training.checkpoints.state import Progress

__all__ = ["Checkpoints", "Progress"]
