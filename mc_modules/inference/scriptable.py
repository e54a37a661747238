"""TorchRec's quantized collection behind an index of ids, in a form that fx and TorchScript take.

The functions here are the leaves of its fx graph, and are written in TorchScript.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.ao.quantization import PlaceholderObserver
from torchrec.modules.embedding_configs import EmbeddingBagConfig, EmbeddingConfig, QuantConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.quant import embedding_modules as quant
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from ..core.guards import refuse_recording
from .collections import ReadOnlyTables
from .id_index import NO_ROW, IdIndex, split_by

_META = torch.device("meta")
Conversion = Callable[[nn.Module], nn.Module]


def in_float(collection: EmbeddingBagCollection | EmbeddingCollection) -> nn.Module:
    """TorchRec's collection for inference, with the rows as they are."""
    is_pooled = isinstance(collection, EmbeddingBagCollection)
    as_float = PlaceholderObserver.with_args(dtype=torch.float32)
    collection.qconfig = QuantConfig(as_float, as_float)
    kind = quant.EmbeddingBagCollection if is_pooled else quant.EmbeddingCollection
    return kind.from_float(collection)


class ScriptableTables(ReadOnlyTables):
    """Has the outputs of `like`, whose configs and outline it takes.

    Inside, each lookup has a feature of its own and every bag is a sum. TorchRec would otherwise
    give a shared feature the same rows in two tables, and reorder the outputs by their pooling.

    Args:
        ids: Which row each id reads.
        vectors: Each table's rows, as `ids` numbers them.
        convert: Takes a collection of these rows, and returns the quantized one.
    """

    collection: quant.EmbeddingBagCollection | quant.EmbeddingCollection
    divisors: torch.Tensor

    def __init__(
        self,
        like: ReadOnlyTables,
        ids: IdIndex,
        vectors: Sequence[torch.Tensor],
        convert: Conversion = in_float,
    ) -> None:
        super().__init__(like.configs, outline := like.outline, like.returns_pair)
        self.ids, self.collection = ids, convert(self._collection_of(vectors))
        if outline.means and not self.collection.output_dtype().is_floating_point:
            raise ValueError(
                f"The tables {outline.means} take means, so output_dtype must be a float."
            )
        dims = {config.name: config.embedding_dim for config in self.configs}
        means = [lookup.table in outline.means for lookup in outline.lookups]
        # A column is divided by the line of lengths that this picks, of which the first is ones.
        lines = [
            (at + 1) * means[at]
            for at, x in enumerate(outline.lookups)
            for _ in range(dims[x.table])
        ]
        self.register_buffer("divisors", ids.pilots.new_tensor(lines), persistent=False)
        # A quantized collection notes the order of its features in a first call, which fx needs.
        features = list(dict.fromkeys(lookup.feature for lookup in outline.lookups))
        nothing, lengths = ids.pilots[:0], ids.pilots.new_zeros(len(features))
        self.eval()(KeyedJaggedTensor(features, nothing, nothing.float(), lengths))

    def forward(self, features: KeyedJaggedTensor):  # type: ignore[no-untyped-def]
        outline = self.outline
        _, wanted, names = map(list, zip(*outline.lookups, strict=True))
        ids, lengths, weights = picked_features(features, wanted, outline.is_weighted)
        rows = self.ids(ids, sizes := lengths.sum(1))
        if self.ids.has_unmanaged:
            rows = checked_rows(rows, NO_ROW)
        output = self.collection(features_of(names, rows, lengths, weights))
        if not outline.pooled:
            return sequences_of(names, output, ids if outline.need_indices else None, sizes)
        return means_of(output, lengths, self.divisors) if outline.means else output

    def scriptable(self) -> ReadOnlyTables:
        return self

    def _collection_of(self, vectors: Sequence[torch.Tensor]) -> nn.Module:
        outline = self.outline
        configs = [
            (EmbeddingBagConfig if outline.pooled else EmbeddingConfig)(
                *rows.shape,
                name=config.name,
                feature_names=[x.name for x in outline.lookups if x.table == config.name],
            )
            for config, rows in zip(self.configs, vectors, strict=True)
        ]
        if outline.pooled:
            collection = EmbeddingBagCollection(configs, outline.is_weighted, _META)
            holders = collection.embedding_bags
        else:
            holders = (collection := EmbeddingCollection(configs, _META)).embeddings
        for config, rows in zip(configs, vectors, strict=True):
            holders[config.name].weight = nn.Parameter(rows, requires_grad=False)
        return collection


@torch.fx.wrap
def picked_features(
    features: KeyedJaggedTensor, wanted: list[str], weighted: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The int64 ids, the [lookups, samples] lengths and the weights of the `wanted` features.

    FBGEMM checks no bounds, so it refuses a batch whose parts do not fit each other.
    """
    if not torch.jit.is_scripting():
        refuse_recording("A quantized collection")
    keys, ids, lengths = features.keys(), features.values(), features.lengths()
    weights = features.weights_or_none() if weighted else None
    if features.variable_stride_per_key() or features.inverse_indices_or_none() is not None:
        raise ValueError(
            "A quantized or scripted collection takes one batch size for all features."
        )
    if (ids.is_floating_point() or ids.dtype == torch.bool) and ids.numel() > 0:
        raise TypeError("Ids must be integers. Keep them in int64 from the source on.")
    if weighted and (weights.numel() if weights is not None else 0) != ids.numel():
        raise ValueError("The collection is weighted, so the batch needs one weight for each id.")
    order: list[int] = []
    if keys != wanted:
        positions: dict[str, int] = {}
        for at, key in enumerate(keys):
            positions[key] = -1 if key in positions else at
        for key in wanted:
            order.append(positions.get(key, -1))
            if order[-1] < 0:
                raise KeyError(f"The batch must have the feature '{key}' once, and has {keys}.")
    if lengths.numel() % len(keys) != 0 or bool(
        (lengths.sum() != ids.numel()) | (lengths < 0).any()
    ):
        raise ValueError("The batch's lengths do not add up to its values, or do not fit its keys.")
    ids, lengths = ids.long(), lengths.reshape(len(keys), lengths.numel() // len(keys)).int()
    if weighted:
        weights = weights.float() if weights is not None else ids.float()
    if len(order) > 0:
        picks = torch.tensor(order, dtype=torch.int32, device=ids.device)
        lengths, ids, weights = torch.ops.fbgemm.permute_2D_sparse_data(
            picks, lengths, ids, weights
        )
    return ids, lengths, weights


@torch.fx.wrap
def checked_rows(rows: torch.Tensor, no_row: int) -> torch.Tensor:
    """FBGEMM would read row 0 in place of one that is out of range."""
    if bool((rows == no_row).any()):
        raise IndexError("A table that is not managed was given a row number that it lacks.")
    return rows


@torch.fx.wrap
def features_of(
    names: list[str],
    rows: torch.Tensor,
    lengths: torch.Tensor,
    weights: torch.Tensor | None,
) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(names, rows, weights, lengths.view(-1), stride=lengths.size(1))


@torch.fx.wrap
def means_of(sums: KeyedTensor, lengths: torch.Tensor, divisors: torch.Tensor) -> KeyedTensor:
    lines = torch.cat([torch.ones_like(lengths[:1]), lengths.clamp(min=1)])
    values = sums.values() / lines.t().index_select(1, divisors)
    return KeyedTensor(sums.keys(), sums.length_per_key(), values)


@torch.fx.wrap
def sequences_of(
    names: list[str],
    vectors: dict[str, JaggedTensor],
    ids: torch.Tensor | None,
    sizes: torch.Tensor,
) -> dict[str, JaggedTensor]:
    """In the order of `names`, with raw `ids` for weights."""
    sequences: dict[str, JaggedTensor] = {}
    pieces = split_by(ids, sizes) if ids is not None else None
    for at, name in enumerate(names):
        weights = pieces[at] if pieces is not None else None
        sequences[name] = JaggedTensor(vectors[name].values(), weights, vectors[name].lengths())
    return sequences
