"""What one rank holds at the fullest moment of a step."""

from dataclasses import astuple, dataclass

from torchft.memory.job import Job, Layout
from torchft.memory.weights import all_weights, block_weights, elements, root_weights, stored_bytes, trainable


@dataclass(frozen=True)
class Usage:
    """Bytes on one device at one moment."""

    weights: int
    gradients: int
    optimizer_state: int
    gathered_blocks: int
    activations: int
    logits: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def peak_usage(job: Job, layout: Layout) -> Usage:
    args, policy, weights = job.args, job.policy, all_weights(job)
    trained, size = elements(trainable(weights), job.shards), policy.compute.itemsize
    resident = not job.config.parallel.cpu_offload
    blocks = 2 if layout.reshard_after_forward else args.n_layers
    block = 8 * args.dim + 3 * args.ffn_dim
    kept = {"none": block, "selective": block // 2, "full": args.dim}[layout.recompute]
    return Usage(
        weights=stored_bytes(weights, job.shards) * resident,
        gradients=trained * policy.trainable.itemsize * resident,
        optimizer_state=2 * trained * policy.optimizer.itemsize * resident,
        gathered_blocks=(elements(root_weights(job)) + blocks * elements(block_weights(job))) * size,
        activations=job.tokens_held(layout) * (args.n_layers * kept + block) * size,
        logits=512 * args.vocab_size * 8,
    )
