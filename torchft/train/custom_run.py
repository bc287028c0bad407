"""A run of a user's own module: what replaces the family's loader, the planner and the kernels."""

from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, cast

from torch import nn

from torchft.config import Config
from torchft.distributed.fsdp import parallelize
from torchft.errors import ConfigError, UserError
from torchft.formats.hub import locate
from torchft.formats.weights import InMemoryWeights, combine_hashes, hash_shard, sample_hash
from torchft.model.custom import CustomModel, ModelFactory, seeded
from torchft.model.recompute import Recompute
from torchft.objectives.objective import Objective
from torchft.optim.registry import OptimizerFactory
from torchft.precision import dtype_name, resolve_policy
from torchft.pretrained.loading import log_narrowing, main_dtype
from torchft.pretrained.spec import open_tokenizer
from torchft.pretrained.transforms import refuse_overflow
from torchft.run_metadata import BaseWeights, SavedLayout
from torchft.train import resume
from torchft.train.build import Run, make_engine

_MICRO_BATCH_TOKENS = 2048
_LEFT_TO_THE_USER = {
    "adapter": "add the adapter in the factory, and freeze the rest",
    "eval.metrics": "score the saved model with the library that defines it",
    "eval.prompts": "generate from the saved model with the library that defines it",
    "parallel.compile": "compile the blocks in the factory",
    "parallel.keep_attention": "choose what the blocks recompute in the factory",
    "parallel.offload_activations": "offload in the factory, with torch.autograd.graph.save_on_cpu",
    "parallel.offload_embedding": "use parallel.cpu_offload",
}


class CustomRun(Run):
    """It has no `spec` and no `plan`, and refuses all that would need them."""

    _can_compile = False

    def __init__(self, factory: ModelFactory, *args: Any, **kwargs: Any) -> None:
        if isinstance(factory, nn.Module) or not callable(factory):
            raise UserError("model takes a function that makes the module, such as `lambda: MyModel()`")
        self._factory = factory
        super().__init__(*args, **kwargs)

    def advising_on_oom(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _open_model(self, config: Config) -> None:
        for key, fix in _LEFT_TO_THE_USER.items():
            if attrgetter(key)(config):
                raise ConfigError(f"{key} is for torchft's own models. With Trainer(model=...), {fix}")
        if config.parallel.context > 1:
            raise ConfigError("with Trainer(model=...), parallel.context is not available. Leave it at 1")
        if resolve_policy(config.precision, self.world.device).float8:
            raise ConfigError('with Trainer(model=...), float8 is not available. Use "bf16-mixed"')
        with self.world.ranks.slow_phase():
            place = locate(config.model.source, config.model.revision)
            self.tokenizer, self.args = open_tokenizer(config.model, place.folder), None
        self.config = config.replace(
            {"model.revision": place.revision, "train.share_prefixes": False, "export.final": False}
        )

    def _choose_layout(self) -> SavedLayout:
        parallel = self.config.parallel
        chosen = {
            "train.micro_batch_tokens": self.config.train.micro_batch_tokens or _MICRO_BATCH_TOKENS,
            "parallel.recompute": "none" if parallel.recompute == "auto" else parallel.recompute,
            "parallel.reshard_after_forward": parallel.reshard_after_forward is not False,
        }
        return SavedLayout(asked={}, chosen=chosen)

    def _build(
        self, objective: Objective, optimizer: OptimizerFactory | None
    ) -> tuple[BaseWeights, dict[str, str]]:
        config, policy, world = self.config, self.policy, self.world
        with world.ranks.slow_phase(), seeded(config.run.seed, world.device):
            model = CustomModel(self._factory()).train()
            for name, weight in model.named_parameters():
                refuse_overflow(
                    name, weight.detach(), policy.compute, 'Set precision.policy to "bf16-mixed" or "fp32"'
                )
        base = self._identify(model)
        log_narrowing((weight.dtype, policy.storage(weight.requires_grad)) for weight in model.parameters())
        model.set_recompute(cast(Recompute, config.parallel.recompute))  # the layout has replaced "auto"
        sharding = parallelize(model, world, config.parallel, policy, reduce_once=False)
        self.engine = make_engine(model, sharding, config, policy, world, objective, optimizer)
        return base, {}

    def _identify(self, model: CustomModel) -> BaseWeights:
        """By its frozen weights, which no checkpoint holds."""
        world, saved = self.world, self.saved
        weights = InMemoryWeights(dict(model.named_parameters()))
        frozen = InMemoryWeights({name: x for name, x in model.named_parameters() if not x.requires_grad})
        world.check_same({"the factory's weights": sample_hash(weights)})
        with world.ranks.slow_phase():
            hashes = hash_shard(frozen, world.rank, world.size)
        fingerprint = combine_hashes(world.ranks.all_gather(hashes))
        if saved:
            resume.check_content("base", saved.base.fingerprint == fingerprint, saved, self.config)
        return BaseWeights(
            asked_revision=self._asked_revision,
            fingerprint=fingerprint,
            dtype=dtype_name(main_dtype(weights)),
        )
