"""Finds the optimizers' state in a folder of `dcp.save`, which does not say what kind they are."""

import re
from collections import defaultdict
from typing import Any

from .model import Model
from .notes import Note, options_of, own_columns
from .optimizers import Slot, fused_state
from .tensors import SavedTensors

_STATE = re.compile(r"((?:.*?\.)??)state\.(.+)")
_OPTION = re.compile(r"((?:.*?\.)??)param_groups\.(.+)\.(\w+)")


def stock_notes(
    tensors: SavedTensors, keys: list[str], model: Model, slots: list[Slot], by_position: bool
) -> list[Note]:
    """Those that a flattened `state_dict()` of one or more optimizers has for `slots`.

    `torch.optim` numbers the parameters. That is followed, as it would be by `load_state_dict`,
    only `by_position`, and if both sides have one optimizer that does so.
    """
    names = {name: slot.key for slot in slots for name in slot.names}
    states = [(match, key) for key in keys if (match := _STATE.fullmatch(key))]
    numbered = {match[1] for match, _ in states if match[2].partition(".")[0].isdigit()}
    plain = [slot for slot in slots if slot.position >= 0]
    if by_position and len(numbered) == len({id(slot.optimizer) for slot in plain}) == 1:
        names |= {str(slot.position): slot.key for slot in plain}
    notes: dict[tuple[str, str], Note] = {}  # by the optimizer's prefix and the parameter's key
    for match, key in states:
        rest = model.own_name(match[2])
        heads = (rest[:at] for at in range(len(rest), 0, -1) if rest[at : at + 1] == ".")
        if (head := next((own for own in heads if own in names), None)) is not None:
            note = notes.setdefault((match[1], names[head]), Note(names[head], None))
            note.state[rest[len(head) + 1 :]] = tensors.key_or_value(key)
    for note in notes.values():
        if any(name.endswith(("momentum1", "stateless")) for name in note.state):
            note.is_fused, note.state = True, fused_state(note.state)
        note.columns = own_columns(note.state)
    groups: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for key in keys:
        if match := _OPTION.fullmatch(key):
            groups[match[1], match[2]][match[3]] = tensors.value(key)
    for (prefix, name), group in groups.items():
        for member in (model.own_name(str(own)) for own in group.get("params", [name])):
            if key := names.get(member, ""):
                notes.setdefault((prefix, key), Note(key, None)).options = options_of(group)
    return list(notes.values())
