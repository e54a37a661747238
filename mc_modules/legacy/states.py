"""Turns the attributes of a public module in a pickle of version 1 into today's."""

from collections.abc import Callable
from typing import Any

State = dict[str, Any]


def id_map_state(state: State) -> State:
    if "_layout" not in state:
        return state
    layout, latest = state.pop("_layout"), state.pop("_activity").admissions
    state["counters"] = {"training": state.pop("_counters")}
    del state["_rules"]
    for name in ("seed", "backend", "label", "partitions", "rows"):
        state[name] = state.pop(f"_{name}")
    return state | {
        "layout": (layout.num_rows, layout.num_partitions),
        "latest": latest and latest.log[:, latest.start : latest.stop],
        "frozen": False,
    }


def module_state(state: State) -> State:
    if "_input_hash" in state:
        input_hash = state.pop("_input_hash")  # a partial of `call_with_size`
        state["input_hash_func"] = input_hash and input_hash.args[0]
        state["read_only_features"] = state.pop("_read_only_features")
        state["_reused"] = state["_reused"].peek()
    return state


def call_with_size(function: Callable[..., Any], size: int, ids: Any) -> Any:
    return function(ids, size)


def collection_state(state: State) -> State:
    if "_remapper" in state["_modules"]:
        state["_modules"]["_tables"] = tables = state["_modules"].pop("_remapper")
        state["first_stores"] = tables.first_stores
    return state


def embeddings_state(state: State) -> State:
    children = state["_modules"]
    if "_tables" not in children:
        maps = children["_managed_collision_collection"]
        children["_tables"] = maps.tables_for(children["_embedding_module"], maps.first_stores)
        state["returns_pair"] = not state.pop("_returns_bare_output", False)
    return state
