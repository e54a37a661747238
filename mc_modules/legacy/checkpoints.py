"""Reads version 1 of a checkpoint's folder, which differs in optimizer state and ranks' files."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..checkpoint.model import MODEL
from ..checkpoint.optimizer_state import STATE, SavedState, options_of
from ..checkpoint.optimizers import WRAPPER, State, fused_state
from ..checkpoint.pickles import RankState
from ..checkpoint.tensors import SavedTensors


def rank_state(fields: Mapping[str, Any]) -> RankState:
    entries = {MODEL + key: value for key, value in fields["buffers"].items()}
    return RankState(fields["extra"], fields["generators"], entries)


def saved_states(
    fields: Mapping[str, Any], tensors: SavedTensors, kinds: Collection[str]
) -> list[SavedState]:
    """Its kind is "fused" for all of FBGEMM's optimizers, and can be a trainer's wrapper's."""
    states: dict[str, State] = {name: {} for name in fields}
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
        options = options_of(own["options"])
        result.append(SavedState(name.rstrip("+"), kind, is_fused, state, options))
    named = {saved.key for saved in result if saved.kind}  # a wrapper's repeats such a one
    return [saved for saved in result if saved.kind or saved.key not in named]
