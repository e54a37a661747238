"""Saves and loads a whole model: its tensors, its optimizers and its stores' rows."""

from .loading import load
from .saving import save

__all__ = ["load", "save"]
