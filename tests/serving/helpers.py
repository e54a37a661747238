"""Oracles for snapshots: the live model, and a reader that follows the documented format."""

import json
from dataclasses import replace
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open

from mc_modules import serving
from mc_modules.tables.table_set import tables_of

from ..models import Case, Spec, Trainer, draw_samples

# Small tables that evict all the time; "plain" is not managed, and "b" shares a feature with "a".
MIXED = Case(
    tables=(
        Spec("a", ("x", "y"), rows=96, dim=12),
        Spec("b", ("x", "z"), rows=50, dim=12, partitions=3, place=1, mean=True),
        Spec("plain", ("p",), rows=31, dim=12, partitions=None),
    )
)
STEPS = draw_samples(MIXED, 24)
KEYS = ["z", "p", "extra", "x", "y"]
CASES = {
    "pooled": MIXED,
    "weighted": replace(MIXED, weighted=True),
    "sequence": replace(MIXED, sequence=True),
}


def trained(case=MIXED, steps=STEPS[:6]):
    trainer = Trainer(case)
    trainer.train(steps)
    return trainer


def ids_in(steps=STEPS):
    """Every id of these steps, and some that never occur."""
    seen = {id_ for step in steps for sample in step for bag in sample.values() for id_, _ in bag}
    return torch.tensor(sorted(seen | set(range(1000, 1100))))


def assert_serves(snapshot, sparse, ids=None):
    """The float32 `snapshot` answers as the unsharded collection does, bit for bit."""
    ids = ids_in() if ids is None else ids
    for name, table in tables_of(sparse).items():
        if table.id_map is None:
            asked, count = torch.arange(len(table.weight)), len(table.weight)
            expected = table.weight.float(), torch.ones(count, dtype=torch.bool)
        else:
            asked, expected, count = (
                ids,
                sparse.read_vectors(name, ids),
                len(table.id_map.items()[0]),
            )
        assert_equal(snapshot[name].lookup(asked), expected)
        assert table.store is not None or len(snapshot[name]) == count


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tensors_of(output):
    if isinstance(output, dict):
        return [x for jt in output.values() for x in (jt.values(), jt.lengths(), jt.weights())]
    return list(output.to_dict().values())


def answers(snapshot, ids=None):
    ids = ids_in() if ids is None else ids
    return {n: snapshot[n].lookup(torch.arange(31) if n == "plain" else ids) for n in snapshot}


def manifest_of(folder):
    return json.loads(Path(folder, "snapshot.json").read_text())


def rewrite_manifest(folder, edit):
    """Apply `edit` and give the result a valid checksum."""
    manifest = manifest_of(folder)
    del manifest["checksum"]
    edit(manifest)
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()
    manifest["checksum"] = xxhash.xxh3_64_hexdigest(canonical)
    Path(folder, "snapshot.json").write_text(json.dumps(manifest))


def data_files(folder):
    return [Path(folder, f["name"]) for e in manifest_of(folder)["exports"] for f in e["files"]]


def replay(folder):
    """For each table, its stored rows by id and by partition, read with `safetensors` alone."""
    manifest = manifest_of(folder)
    tables = {name: ({}, {}) for name in manifest["tables"]}
    for path in data_files(folder):
        with safe_open(path, "np") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        for name, (rows, fallback) in tables.items():
            for id_ in tensors.get(f"{name}/removed_ids", []):
                del rows[int(id_)]
            for target, keys, values in (
                (rows, "ids", "vectors"),
                (fallback, "fallback_partitions", "fallback_vectors"),
            ):
                pairs = tensors.get(f"{name}/{keys}", []), tensors.get(f"{name}/{values}", [])
                target.update((int(k), row.tobytes()) for k, row in zip(*pairs, strict=True))
    counts = {name: table["num_partitions"] for name, table in manifest["tables"].items()}
    return {n: (r, [fallback[p] for p in range(counts[n])]) for n, (r, fallback) in tables.items()}


def assert_equals_fresh(folder, model, ids=None):
    """The folder's base and deltas hold what a new base of `model` would."""
    fresh = Path(folder).with_name(f"{Path(folder).name}-fresh")
    serving.export(model, fresh, dtype=manifest_of(folder)["dtype"])
    assert replay(folder) == replay(fresh)
    assert manifest_of(folder)["num_ids"] == manifest_of(fresh)["num_ids"]
    assert_equal(answers(serving.load(folder), ids), answers(serving.load(fresh), ids))


def scanned(table):
    """A served table as a dict from id to vector."""
    pairs = [
        pair
        for ids, rows in table.scan_vectors()
        for pair in zip(ids.tolist(), rows.tolist(), strict=True)
    ]
    assert len(pairs) == len(dict(pairs)) == len(table)
    return dict(pairs)


def assert_changes(snapshot, name, since, old, new):
    """`changes` gives what tells the dict `new` from the dict `old`."""
    written, removed = snapshot.changes(name, since=since)
    assert written.dtype == removed.dtype == torch.int64
    assert sorted(written.tolist()) == sorted(id_ for id_ in new if old.get(id_) != new[id_])
    assert sorted(removed.tolist()) == sorted(old.keys() - new.keys())


def one_table(rows=64, dim=4, name="t", **options):
    import torchrec

    import mc_modules as mc

    config = torchrec.EmbeddingBagConfig(rows, dim, name, feature_names=["f"])
    return mc.manage(torchrec.EmbeddingBagCollection([config]), **options)


def filled(count, dim=4, seed=0, name="t", **options):
    """A collection whose table has `count` random ids; also those and their vectors."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator)
    vectors = torch.randn(count, dim, generator=generator)
    sparse = one_table(2 * count + 64, dim, name, **options)
    sparse.write_vectors(name, ids, vectors)
    return sparse, ids, vectors
