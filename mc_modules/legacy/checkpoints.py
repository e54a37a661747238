"""Reads version 1 of a checkpoint's folder, which differs in its notes and in its ranks' files."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..checkpoint.model import MODEL
from ..checkpoint.notes import STATE, Note, options_of, own_columns
from ..checkpoint.optimizers import WRAPPER, fused_state
from ..checkpoint.tensors import SavedTensors


def rank_state(own: dict[str, Any]) -> dict[str, Any]:
    return own | {"entries": {MODEL + key: value for key, value in own["buffers"].items()}}


def notes(fields: Mapping[str, Any], tensors: SavedTensors, kinds: Collection[str]) -> list[Note]:
    """Its kind is "fused" for all of FBGEMM's optimizers, and can be a trainer's wrapper's."""
    states: dict[str, dict[str, Any]] = {name: {} for name in fields}
    for key in tensors.entries:
        rest = name = key.removeprefix(STATE)
        while key.startswith(STATE) and (name := name.rpartition(".")[0]):
            if name in states:
                states[name][rest[len(name) + 1 :]] = tensors.key_or_value(key)
                break
    result = []
    for name, own in sorted(fields.items()):
        is_fused, state = own["kind"] == "fused", states[name]
        kind = own["kind"] if own["kind"] in kinds or hasattr(torch.optim, own["kind"]) else None
        if name.startswith("#") and not own["options"]:
            kind, is_fused = WRAPPER, False
        if is_fused:
            state = fused_state(state) | ({} if own["step"] is None else {"step": own["step"]})
        options, columns = options_of(own["options"]), own_columns(state)
        result.append(Note(name.rstrip("+"), kind, is_fused, state, options, columns=columns))
    named = {note.key for note in result if note.kind}  # a wrapper's note repeats such a one
    return [note for note in result if note.kind or note.key not in named]
