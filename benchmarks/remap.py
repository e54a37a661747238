"""Training remaps and lookups beside TorchRec's: large calls, two threads, and small calls."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torchrec
from torchrec.modules import mc_modules as torchrec_mc

import mc_modules as mc

from .measuring import report, seconds_per_call
from .workloads import feeding, filled_mpzch, ids_of, jagged, keyed, mch, zipf

ROWS, SIZE = 1 << 20, 1 << 16
TURNS, CALLS = 7, 10
# How many times faster than MCH each admission should train.
BARS = {"auto": 20, "always": 20, "contested": 25}


def with_threads(contestants: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    """One thread each, unless its name says two."""

    def call(name: str) -> None:
        if torch.get_num_threads() != (threads := 2 if name.endswith("2 threads") else 1):
            torch.set_num_threads(threads)
        contestants[name]()

    return {name: partial(call, name) for name in contestants}


def with_evict(module: Any) -> Callable[[Any], Any]:
    """As a collection calls a module in training."""
    return lambda features: (module(features), module.evict())


def training(vocabulary: int, exponent: float) -> None:
    print(
        f"Training: {ROWS:,} rows, full; Zipf {exponent} over {vocabulary:,} ids; {SIZE:,} a call"
    )
    ours = {name: mc.ManagedCollisionModule(ROWS, admission=name) for name in BARS}
    peers = {f"MCH, interval {interval}": mch(ROWS, interval) for interval in (10, 1)}
    for batch in ids_of(torch.arange(20 * SIZE).flip(0)).split(SIZE):
        for module in (ours | peers).values():
            with_evict(module)(jagged(batch))
    for _ in range(300):
        batch = jagged(zipf(SIZE, vocabulary, exponent))
        for module in ours.values():
            module(batch)
    twins = {f"{name}, 2 threads": mc.ManagedCollisionModule(ROWS, admission=name) for name in ours}
    for twin, module in zip(twins.values(), ours.values(), strict=True):
        twin.load_state_dict(module.state_dict())
    before = {name: module.stats() for name, module in ours.items()}
    batches = [jagged(zipf(SIZE, vocabulary, exponent)) for _ in range((TURNS + 1) * CALLS)]
    contestants = {name: feeding(with_evict(module), batches) for name, module in peers.items()}
    contestants |= {name: feeding(module, batches) for name, module in (ours | twins).items()}
    times = seconds_per_call(with_threads(contestants), TURNS, CALLS)
    for name, seconds in times.items():
        report(name, seconds / SIZE * 1e9, "ns/id")
    for name, module in ours.items():
        pair = f"{name}, 2 threads"
        torch.testing.assert_close(twins[pair].state_dict(), module.state_dict(), rtol=0, atol=0)
        hits = module.stats().hits - before[name].hits
        report(f"{name}: hits", 100 * hits / (SIZE * len(batches)), "%")
        for peer, least in zip(peers, (BARS[name], None), strict=True):
            report(f"{name}: faster than {peer}", times[peer] / times[name], "x", least=least)
        report(f"{name}: faster on 2 threads", times[name] / times[pair], "x", least=1.5)


def lookups() -> None:
    known = ids_of(torch.arange(ROWS * 9 // 10))
    ours, peer = mc.ManagedCollisionModule(ROWS), filled_mpzch(ROWS, known)
    for batch in known.split(SIZE):
        ours(jagged(batch))
    ours.eval()
    for unknown, bar in ((0.0, 4), (0.1, 7)):
        print(f"Lookup: {ROWS:,} rows, 90% full; uniform ids, {unknown:.0%} unknown")
        numbers = torch.randint(0, round(len(known) / (1 - unknown)), (40, SIZE))
        batches = [jagged(ids) for ids in ids_of(numbers)]
        contestants = {
            "MPZCH": feeding(peer, cycle(batches)),
            "ours": feeding(ours, cycle(batches)),
            "ours, 2 threads": feeding(ours, cycle(batches)),
        }
        times = seconds_per_call(with_threads(contestants), TURNS, 4 * CALLS)
        for name, seconds in times.items():
            report(name, seconds / SIZE * 1e9, "ns/id")
        report("faster than MPZCH", times["MPZCH"] / times["ours"], "x", least=bar)
        report("faster on 2 threads", times["ours"] / times["ours, 2 threads"], "x", least=1.5)


def small_calls(rows: int, tables: int = 26, size: int = 128) -> None:
    print(f"Small calls: a collection of {tables} full tables of {rows:,} rows, {size} ids each")
    keys = [f"t{index}" for index in range(tables)]
    configs = [torchrec.EmbeddingBagConfig(rows, 32, key, feature_names=[key]) for key in keys]
    ours = mc.ManagedCollisionCollection(
        {k: mc.ManagedCollisionModule(rows) for k in keys}, configs
    )
    peer = torchrec_mc.ManagedCollisionCollection({k: mch(rows, 10) for k in keys}, configs)
    for batch in ids_of(torch.arange(2 * rows).flip(0)).chunk(10):
        for collection in (ours, peer):
            collection(keyed(keys, batch.repeat(tables)))
    for training, bar in ((True, 5), (False, 2)):
        ids = [zipf(tables * size, 16 * rows) for _ in range((TURNS + 1) * 2 * CALLS)]
        # A KeyedJaggedTensor caches its offsets, so each collection gets its own.
        contestants = {
            "TorchRec": feeding(with_evict(peer.train(training)), [keyed(keys, i) for i in ids]),
            "ours": feeding(ours.train(training), [keyed(keys, i) for i in ids]),
        }
        times = seconds_per_call(with_threads(contestants), TURNS, 2 * CALLS)
        mode = "training" if training else "evaluation"
        for name, seconds in times.items():
            report(f"{name}, {mode}", seconds * 1e3, "ms")
        report(f"faster in {mode}", times["TorchRec"] / times["ours"], "x", least=bar)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    training(16 * ROWS, 1.05)
    training(1 << 40, 1.1)
    lookups()
    small_calls(1000)
    small_calls(200_000)


if __name__ == "__main__":
    main()
