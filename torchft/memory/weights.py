"""The model's weights as shapes and dtypes, with no tensor made."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

from torchft.memory.job import Job
from torchft.model.args import ModelArgs
from torchft.model.nf4 import packed_row_bytes


@dataclass(frozen=True)
class Weight:
    rows: int
    columns: int
    trainable: bool
    itemsize: int  # as stored
    packed: bool = False

    def elements(self, shards: int) -> int:
        """On one of `shards` ranks. FSDP splits the rows, and pads the last ranks to the first's size."""
        return ceil(self.rows / shards) * self.columns


def elements(weights: Iterable[Weight], shards: int = 1) -> int:
    return sum(weight.elements(shards) for weight in weights)


def stored_bytes(weights: Iterable[Weight], shards: int = 1) -> int:
    return sum(weight.elements(shards) * weight.itemsize for weight in weights)


def trainable(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.trainable]


def frozen(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if not weight.trainable]


def projections(args: ModelArgs) -> dict[str, tuple[int, int]]:
    """Each projection's outputs and inputs."""
    queries, keys = args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
    return {
        "q_proj": (queries, args.dim),
        "k_proj": (keys, args.dim),
        "v_proj": (keys, args.dim),
        "o_proj": (args.dim, queries),
        "gate_proj": (args.ffn_dim, args.dim),
        "up_proj": (args.ffn_dim, args.dim),
        "down_proj": (args.dim, args.ffn_dim),
    }


def trains(job: Job, name: str) -> bool:
    """Whether the base weight that `adapter.also_train` would call `name` is trained."""
    if job.config.adapter is None:
        return True
    tied = job.args.tie_embeddings and name in ("embed_tokens", "lm_head")
    return bool(set(job.config.adapter.also_train) & ({"embed_tokens", "lm_head"} if tied else {name}))


def block_weights(job: Job) -> list[Weight]:
    """Those of one decoder block."""
    args, adapter = job.args, job.config.adapter
    norms = [args.dim] * 2 + [args.head_dim] * 2 * args.qk_norm
    weights = [_weight(job, size, 1, trains(job, "norm")) for size in norms]
    for name, (outputs, inputs) in projections(args).items():
        if job.config.model.quantize:
            size = job.policy.compute.itemsize  # the unit in which gathered weights are counted
            weights.append(Weight(outputs, packed_row_bytes(inputs) // size, False, size, packed=True))
        else:
            weights.append(_weight(job, outputs, inputs, adapter is None))
        if args.qkv_bias and name in ("q_proj", "k_proj", "v_proj"):
            weights.append(_weight(job, outputs, 1, adapter is None))
        if adapter and name in adapter.targets:
            weights += [_weight(job, adapter.rank, inputs, True), _weight(job, outputs, adapter.rank, True)]
    return weights


def root_weights(job: Job) -> list[Weight]:
    """The embedding, the head and the last norm."""
    args = job.args
    tables = ["embed_tokens"] if args.tie_embeddings else ["embed_tokens", "lm_head"]
    weights = [_weight(job, args.vocab_size, args.dim, trains(job, name)) for name in tables]
    return [*weights, _weight(job, args.dim, 1, trains(job, "norm"))]


def all_weights(job: Job) -> list[Weight]:
    return root_weights(job) + block_weights(job) * job.args.n_layers


def _weight(job: Job, rows: int, columns: int, trained: bool) -> Weight:
    return Weight(rows, columns, trained, job.policy.storage(trained).itemsize)
