"""What a run needs of the host: memory for saves and offloading, and disk."""

from torchft.memory.job import Job
from torchft.memory.weights import all_weights, elements, stored_bytes, trainable


def checkpoint_bytes(job: Job) -> int:
    """One checkpoint on disk: the trainable weights and their two moments."""
    moments = 2 * job.policy.optimizer.itemsize if job.config.checkpoint.save_optimizer else 0
    return elements(trainable(all_weights(job))) * (job.policy.trainable.itemsize + moments)


def snapshot_bytes(job: Job) -> int:
    """The host memory in which one rank keeps its shards for a background save."""
    return checkpoint_bytes(job) // job.shards if job.config.checkpoint.background else 0


def offloaded_bytes(job: Job) -> int:
    """The host memory in which one rank keeps its weights, gradients and moments."""
    if not job.config.parallel.cpu_offload:
        return 0
    weights, policy = all_weights(job), job.policy
    per_trained = policy.trainable.itemsize + 2 * policy.optimizer.itemsize
    return stored_bytes(weights, job.shards) + elements(trainable(weights), job.shards) * per_trained


def disk_bytes(job: Job) -> int:
    """The run directory at its fullest: the kept checkpoints, the best, the one being written, the export."""
    config, trained = job.config, trainable(all_weights(job))
    has_best = bool(config.data.eval or config.data.eval_fraction)
    # A full export is in the source's dtype, which is unknown before the download and nearly always 16 bits.
    export = stored_bytes(trained) if config.adapter else 2 * elements(trained)
    return (config.checkpoint.keep + has_best + 1) * checkpoint_bytes(job) + export * config.export.final
