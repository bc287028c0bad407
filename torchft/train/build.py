"""From a config to the parts that the training loop needs, resumed if there is a checkpoint."""

import datetime
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

import torch

from torchft.checkpoint.store import Checkpoint, find_checkpoint
from torchft.checkpoint.upgrade import DATA_VERSION
from torchft.config import Config
from torchft.config.keys import flatten, path_keys
from torchft.config.section import scorer_name
from torchft.config.sections import USUAL_SEQ_LEN
from torchft.data.dataset import Dataset, Datasets, open_datasets
from torchft.data.loader import Loader
from torchft.distributed.context_parallel import with_slice
from torchft.distributed.device import compute_capability, total_memory, use_expandable_segments
from torchft.distributed.fsdp import Sharding, parallelize
from torchft.distributed.process_groups import World
from torchft.errors import ConfigError
from torchft.formats.weights import combine_hashes, hash_shard, sample_hash
from torchft.generation.prompts import read_prompts
from torchft.generation.scorers import RewardFunctions
from torchft.generation.scoring import Scoring
from torchft.kernels.selection import Check, Selection, select_kernels
from torchft.kernels.startup_check import FEW_TOKENS, Checks
from torchft.memory.job import SWITCHES, Job
from torchft.memory.planner import Plan
from torchft.memory.preflight import preflight
from torchft.metrics.logger import check_dashboards
from torchft.model.args import ModelArgs
from torchft.model.build import build_model
from torchft.model.custom import CustomModel
from torchft.model.execution import Execution
from torchft.model.policy import policy_fault, refuse_unfit_policy, settle_precision
from torchft.model.recompute import tile_size
from torchft.model.transformer import Llama
from torchft.objectives.objective import Objective
from torchft.optim.adamw import rounds_stochastically
from torchft.optim.loss_scaling import LossScale
from torchft.optim.registry import OptimizerFactory, make_optimizer
from torchft.precision import DtypePolicy, DtypeSupport, dtype_name, resolve_policy
from torchft.pretrained.loading import load_weights, main_dtype, open_base
from torchft.pretrained.spec import ModelSpec, open_spec
from torchft.pretrained.untrained_tokens import report_token_rows, trains_whole_embeddings, untrained_tokens
from torchft.run_dir import RunDirectory
from torchft.run_metadata import REPLACEABLE, BaseWeights, RunMetadata, SavedLayout
from torchft.tokenizer.tokenizer import Tokenizer
from torchft.train import resume
from torchft.train.checkpointing import Checkpointer
from torchft.train.engine import Engine
from torchft.train.evaluation import prepare_pass
from torchft.train.registry import make_method, with_objective_defaults
from torchft.train.reporting import Reporter
from torchft.train.scoring import check_eval_settings
from torchft.train.second_stage import check_same_model, with_first_stage

logger = logging.getLogger(__name__)

Records = Sequence[Mapping[str, Any]]

_MOST_CHECKED_TOKENS = 2048


class Run:
    """Making one is a collective, and leaves an existing run as it is. What needs closing goes on `stack`."""

    config: Config  # with every automatic choice made
    spec: ModelSpec  # absent in a CustomRun
    tokenizer: Tokenizer
    args: ModelArgs | None  # None in a CustomRun
    engine: Engine
    _can_compile = True

    def __init__(
        self,
        config: Config,
        stack: ExitStack,
        *,
        train_data: Records | None,
        eval_data: Records | None,
        objective: Objective | None,
        optimizer: OptimizerFactory | None,
        rewards: RewardFunctions | None,
        callbacks: Sequence[object],
        on_commit: Callable[[Checkpoint], None],
    ) -> None:
        given: dict[str, object] = {"data.train": train_data, "data.eval": eval_data, "grpo.rewards": rewards}
        given |= {"train.objective": objective, "optimizer.name": optimizer}
        replaced_keys = [key for key, value in given.items() if value is not None]
        config = config if rewards is None else config.replace({"grpo.rewards": None})
        check_dashboards(config.log)
        self.world = world = stack.enter_context(closing(World(config.parallel)))
        use_expandable_segments(world.device)
        if config.optimizer.name == "muon" and optimizer is None:
            world.connect_pairs(world.device_mesh.get_group("shard"))
        self.directory = _lock_directory(config.run.dir, world, stack)
        self.reporter = stack.enter_context(Reporter(self.directory, world.ranks))
        self.checkpointer = Checkpointer(config, world, stack, on_commit)
        self.progress = self.checkpointer.progress
        latest = stack.enter_context(checks := ExitStack()).enter_context(self.checkpointer.opening())
        if latest is None:
            self.reporter.check_never_saved()
        self.saved = saved = RunMetadata.of(latest) if latest else None

        # All that can be refused is refused before any weights are read.
        self._start = None if saved else self._find_start(config.checkpoint.init_from)
        self.started_from = saved.started_from if saved else str(self._start.path) if self._start else None
        self._chooses_tokens = (
            not saved and config.adapter is not None and config.adapter.train_tokens is None
        )
        self._asked_revision = saved.base.asked_revision if saved else config.model.revision
        self._open_model(self._with_defaults(config))
        self._choose_policy()
        if saved:
            resume.check_model(saved, self.args, self.config)
            resume.check_changes(saved, self.config)
        elif self._start:
            check_same_model(self._start, self.config, self.args, self.tokenizer)
        self.method = method = make_method(self, objective, rewards)
        objective, self._prepares, self._reread = method.objective, method.prepares, False
        self.datasets = self._open_datasets(train_data, eval_data)
        with world.ranks.slow_phase():
            check_eval_settings(self.config, self.datasets, method.figures)
            prepared, held_out = method.open_data(), self.datasets.eval_sets
            scores = held_out and (config.eval.metrics or method.rewards)
            self.scoring = (
                Scoring(self.spec.text, self.spec.config.eval, held_out, method.rewards, saved is not None)
                if scores
                else None
            )
            self.sample_prompts = (
                read_prompts(self.spec.text, config.eval.prompts) if config.eval.prompts else []
            )
        layout = self._choose_layout()
        self.config = self.config.replace(layout.chosen)
        self.loader = make_loader(self.config, self.args, world)

        if config.train.deterministic and world.device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        with self.advising_on_oom():
            base, kernels = self._build(objective, optimizer)
            parts = {"objective": objective, "optimizer": self.engine.optimizer}
            metadata = RunMetadata(
                config=self.config,
                model=self.args,
                base=base,
                data_version=DATA_VERSION,
                left_out=self.datasets.left_out,
                layout=layout,
                classes={
                    role: type(parts[role]).__name__ if key in replaced_keys else config.get(key)
                    for role, key in REPLACEABLE.items()
                },
                replaced_keys=replaced_keys,
                kernels=kernels,
                best_metric=None if self.config.eval.best == "loss" else self.config.eval.best,
                started_from=self.started_from,
                depends_on=method.load(),
                **self._fingerprints(self.datasets),
            )
            self._describe(metadata)
            self._restore(latest, metadata, prepared, callbacks)
        checks.close()

    def advising_on_oom(self) -> AbstractContextManager[None]:
        return self.plan.advising_on_oom()

    def on_all_ranks(self, check: Check) -> list[str | None]:
        """Each rank's result of a kernel's check."""
        with self.world.ranks.slow_phase():  # compiling takes long, and longer on some ranks
            fault = check()
        return self.world.ranks.all_gather(fault)

    def _find_start(self, path: str | None) -> Checkpoint | None:
        """The checkpoint that checkpoint.init_from names."""
        with self.world.ranks.sync_errors():
            found = find_checkpoint(path).path if path else None
        # If that run is live, ranks may have seen different checkpoints as its newest.
        found = self.world.ranks.broadcast(found)
        return find_checkpoint(found) if found else None

    def _with_defaults(self, config: Config) -> Config:
        """The config with its defaults filled in, and agreed by all ranks."""
        world, saved = self.world, self.saved
        if saved and config.precision.policy == "auto" and config.precision.frozen is None:
            config = config.replace({"precision.frozen": saved.config.precision.frozen})  # auto may set it
        with world.ranks.slow_phase():
            config = resume.inherit(config, saved) if saved else with_first_stage(config, self._start)
        config = with_objective_defaults(config)
        self._check_device(config)
        defaults = {
            "parallel.compile": self._can_compile and config.compiles_on(world.device.type),
            "data.template_date": world.ranks.broadcast(datetime.date.today().isoformat()),
        }
        unset = {key: value for key, value in defaults.items() if config.get(key) is None}
        config = config.replace(unset)
        world.check_same({k: v for k, v in flatten(config.to_dict()).items() if k not in path_keys()})
        return config

    def _check_device(self, config: Config) -> None:
        """Refuse a policy that some rank's device cannot compute in. That needs none of the model's files."""
        world = self.world
        with world.ranks.sync_errors():
            policy, support = resolve_policy(config.precision, world.device), DtypeSupport.of(world.device)
            if self.saved and (fault := policy_fault(policy, None, support)):
                raise ConfigError(
                    f"the run in {config.run.dir} keeps its precision, which {fault}. Resume it on another "
                    "GPU, or start a new run from its weights, with checkpoint.init_from and another run.dir"
                )
            refuse_unfit_policy(policy, None, support)

    def _choose_policy(self) -> None:
        """Replace "auto" by the policy that suits the model on this device."""
        world, support = self.world, DtypeSupport.of(self.world.device)
        self.config = settle_precision(self.config, self.args, support)
        world.check_same({f"precision.{key}": value for key, value in self.config.precision})
        self.policy = resolve_policy(self.config.precision, world.device)
        if not self.saved:  # a run that has begun cannot change its policy
            refuse_unfit_policy(self.policy, self.args, support)
        if self.args:
            self.spec = replace(self.spec, config=self.config)

    def _open_model(self, config: Config) -> None:
        """Its small files only."""
        world, saved = self.world, self.saved
        with world.ranks.slow_phase():
            if saved and saved.model and (adapter := config.get("adapter.init_from")):
                # The checkpoint has taken the place of that adapter, which may be gone.
                without = config.replace({"adapter.init_from": None})
                spec = open_spec(without, trained_vocab_size=saved.model.vocab_size, begun=True)
                spec = replace(spec, config=spec.config.replace({"adapter.init_from": adapter}))
            else:
                trained = saved or (self._start and RunMetadata.of(self._start))
                rows = trained.model.vocab_size if trained and trained.model and config.adapter else 0
                spec = open_spec(config, trained_vocab_size=rows, begun=saved is not None)
                spec.check_tokenizer()
        self.spec, self.config, self.tokenizer, self.args = spec, spec.config, spec.tokenizer, spec.args
        added = map(spec.tokenizer.backend.token_to_id, config.model.add_tokens)
        self._train_tokens(id_ for id_ in added if id_ is not None)

    def _train_tokens(self, ids: Iterable[int]) -> None:
        """Add to adapter.train_tokens, where a new run has left that open."""
        adapter = self.config.adapter
        if not (adapter and self._chooses_tokens) or trains_whole_embeddings(adapter, self.spec.args):
            return
        if ids := sorted({*ids, *(adapter.train_tokens or [])}):
            self.config = self.config.replace({"adapter.train_tokens": ids})
            self.spec = replace(self.spec, config=self.spec.config.replace({"adapter.train_tokens": ids}))

    def _train_untrained_tokens(self) -> None:
        """It reads the base's embeddings, so it comes after all that can be refused."""
        with self.world.ranks.slow_phase():
            found = untrained_tokens(self.spec, self.datasets.train) if self.world.rank == 0 else set()
        self._train_tokens(self.world.ranks.broadcast(found))

    def _open_datasets(self, train_data: Records | None, eval_data: Records | None) -> Datasets:
        config, saved = self.config, self.saved
        read = partial(
            open_datasets,
            tokenizer=self.tokenizer,
            seed=config.run.seed,
            form=config.needs.form,
            train_records=train_data,
            eval_records=eval_data,
            context=self.args.max_positions if self.args else USUAL_SEQ_LEN,
            resuming=saved is not None,
            left_out=saved.left_out if saved else None,
        )
        with self.world.ranks.slow_phase():
            datasets = resume.read_again(read, saved, config) if saved else read(config.data)
        found = self._fingerprints(datasets)
        self.world.check_same(
            found
            | {"model": self.args and asdict(self.args), "model.revision": config.model.revision}
            | {"eval.metrics": list(map(scorer_name, config.eval.metrics))}
        )
        if saved:
            resume.check_content("base", saved.describes(self.args), saved, config)
            resume.check_content("tokenizer", saved.tokenizer == found["tokenizer"], saved, config)
            same_data, same_eval = saved.data == found["data"], saved.eval_data == found["eval_data"]
            older_rules = saved.data_version < DATA_VERSION
            self._reread = older_rules and not (same_data and (same_eval or not self._prepares))
            if self._reread:
                resume.check_new_reading(datasets.train.summary(), saved, config)
            else:
                resume.check_content("data", same_data, saved, config)
                resume.check_eval_data(saved.eval_data, found["eval_data"], self._prepares)
        logger.info("training data: %s", datasets.train.summary())
        if datasets.eval:
            logger.info("evaluation data: %s", datasets.eval.summary())
        elif config.checkpoint.on_best:
            logger.warning(
                "checkpoint.on_best does nothing without held-out data: set data.eval or data.eval_fraction"
            )
        return datasets

    def _fingerprints(self, datasets: Datasets) -> dict[str, Any]:
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "data": datasets.train.fingerprint,
            "eval_data": datasets.eval.fingerprint if datasets.eval else None,
        }

    def _choose_layout(self) -> SavedLayout:
        """Make the planner's choices, or keep the saved ones where the same was asked of the same devices."""
        config, world, data = self.config, self.world, self.datasets
        self.spec.check_length(data.longest)
        device, memory = (
            world.device.type,
            min(world.ranks.all_gather(total_memory(world.device, world.local_size))),
        )
        prefix, rest = data.train.shared_prefix() if config.train.share_prefixes else (0, 0)
        job = Job(config, self.spec.args, self.policy, world.size, device, data.longest, memory, prefix, rest)
        job = replace(job, teacher=self.method.teacher, capability=compute_capability(world.device))
        asked = config.parallel.model_dump(exclude={"timeout_seconds"})
        asked |= {
            "micro_batch_tokens": config.train.micro_batch_tokens,
            "ranks": world.size,
            "device": device,
        }

        plan = None
        if self.saved and resume.same_request(self.saved.layout, asked):
            kept = Plan.of(replace(job, config=config.replace(self.saved.layout.chosen)))
            # Hosts' memory always differs a little, and another budget would mean other dropout masks.
            if self.saved.layout.asked["device_bytes"] == memory or (device == "cpu" and kept.fits):
                plan = kept
        self.plan = plan = plan or Plan.of(job)
        for warning in preflight(plan, local_ranks=world.local_size, tokens_per_step=self._tokens_per_step()):
            logger.warning("%s", warning)
        return SavedLayout(asked=asked | {"device_bytes": memory}, chosen=plan.settings)

    def _tokens_per_step(self) -> int:
        job = self.plan.job
        return int((self.datasets.train.mean_tokens + job.sampled_tokens) * job.examples_a_step)

    def _build(
        self, objective: Objective, optimizer: OptimizerFactory | None
    ) -> tuple[BaseWeights, dict[str, str]]:
        """Make the engine with the starting weights. Return what identifies them, and the kernels' names."""
        if self._chooses_tokens:
            self._train_untrained_tokens()
        report_token_rows(self.spec)
        kernels = self._select_kernels(custom_optimizer=optimizer is not None)
        self.engine = build_engine(self.config, self.plan, self.world, kernels, objective, optimizer)
        base = self._load_base()
        model = cast(Llama, self.engine.model)
        model.execution.prepare(model.blocks)
        return base, kernels.names

    def _select_kernels(self, custom_optimizer: bool) -> Selection:
        """It comes before the model is allocated, while the device has room for the checks."""
        config, policy, world, args = self.config, self.policy, self.world, self.spec.args

        tokens = min(self.plan.micro_batch_tokens, self._tokens_per_step() // world.size)
        checks = Checks(
            args,
            partial(build_model, config=config, policy=policy),
            world.device,
            policy.compute,
            tokens=min(max(tokens, FEW_TOKENS), _MOST_CHECKED_TOKENS),
            inference=self.datasets.eval is not None or self._prepares or bool(config.needs.sampling),
            adapter_off=bool(config.needs.reference) and config.adapter is not None,
        )
        rounds_on_device = rounds_stochastically(policy) and not (
            custom_optimizer or config.parallel.cpu_offload
        )
        selection = select_kernels(
            checks,
            compile=bool(config.parallel.compile),
            # NF4 weights are written out for each matmul anyway.
            fold_lora=tokens >= args.dim or config.model.quantize is not None,
            join_weights=self.plan.job.joins_weights,
            adamw_dtypes=(policy.trainable, policy.optimizer) if rounds_on_device else None,
            on_all_ranks=self.on_all_ranks,
            generates=config.generates,
        )
        if world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(world.device)
        return selection

    def _load_base(self) -> BaseWeights:
        """Fill in the base's weights where no checkpoint will, and return what identifies them."""
        config, world, saved = self.config, self.world, self.saved
        all_saved = saved is not None and config.adapter is None
        source = ("model.source", "model.revision")
        if saved and all_saved and all(saved.config.get(key) == config.get(key) for key in source):
            return saved.base

        with world.ranks.slow_phase():
            base = open_base(self.spec)
            sample = sample_hash(base)
        # Each rank hashes only a part for the fingerprint, which therefore cannot tell their copies apart.
        world.check_same({"the model's weights": sample})
        with world.ranks.slow_phase(), ThreadPoolExecutor(1) as thread:
            hashing = thread.submit(hash_shard, base, world.rank, world.size)
            if config.model.init == "random":
                hashing.result()  # random weights are drawn one at a time, and two readers would redraw them
            if not all_saved:
                load_weights(self.engine.model, base, self.spec, self.policy, self._start)
            hashes = hashing.result()
        fingerprint, dtype = combine_hashes(world.ranks.all_gather(hashes)), main_dtype(base)
        if saved:
            resume.check_content("base", saved.base.fingerprint == fingerprint, saved, config)
        others = {name: dtype_name(other) for name, other in base.dtypes.items() if other != dtype}
        return BaseWeights(
            asked_revision=self._asked_revision,
            fingerprint=fingerprint,
            dtype=dtype_name(dtype),
            other_dtypes=others,
        )

    def _describe(self, metadata: RunMetadata) -> None:
        config, world = self.config, self.world
        replicas = f" in {world.mesh.replicate} replicas" if world.mesh.replicate > 1 else ""
        replicas += f", context {world.mesh.context}" * (world.mesh.context > 1)
        trainable = sum(weight.numel() for weight in self.engine.model_parameters.values())
        method = "full" if config.adapter is None else "QLoRA" if config.model.quantize else "LoRA"
        method = method if self.args else "the program's own module"
        logger.info(f"model: {config.model.source}, {method}, {trainable:,} trainable parameters")
        logger.info(f"precision: {self.policy}; the source is {metadata.base.dtype}")
        logger.info(
            f"layout: {world.size} x {world.device.type}{replicas}, "
            f"{config.train.micro_batch_tokens} tokens a micro-batch, recompute {config.parallel.recompute}"
            + "".join(f", {key}" for key in SWITCHES if getattr(config.parallel, key))
        )

    def _restore(
        self,
        latest: Checkpoint | None,
        metadata: RunMetadata,
        prepared: Mapping[str, Dataset],
        callbacks: Sequence[object],
    ) -> None:
        """From the newest checkpoint, or else from checkpoint.init_from."""
        config, saved = self.config, self.saved
        self.checkpointer.track(metadata, self.engine, prepared, callbacks, self.method.states)
        self.unprepared = [] if latest else list(prepared.values())  # the `prepare` pass has yet to run on
        self.new_eval = saved is not None and (
            metadata.eval_data not in (None, saved.eval_data) or metadata.best_metric != saved.best_metric
        )
        if latest and saved:
            if metadata.best_metric != saved.best_metric:
                logger.warning("eval.best has changed, so the best step is chosen afresh")
            resume.check_classes(saved.classes, metadata.classes, config)
            resume.check_dependencies(saved.depends_on, metadata.depends_on, config)
            resume.check_kernels(saved.kernels, metadata.kernels or {})
            if self._reread and prepared:
                self._prepare_again(list(prepared.values()))
            self.checkpointer.resume(latest, keep_prepared=self._reread, new_eval=self.new_eval)
            self.progress.position = self.progress.position.after(0, len(self.datasets.train))
            resume.check_length(saved.config, config, self.progress, len(self.datasets.train))
        elif self._start:
            self.checkpointer.start_from(self._start)

    def _prepare_again(self, datasets: list[Dataset]) -> None:
        """The saved results of the `prepare` pass are for other examples. It needs the starting weights."""
        start = self._find_start(self.config.checkpoint.init_from)
        if self.args:  # a user's model has them still
            with self.world.ranks.slow_phase():
                spec = open_spec(self.config, begun=True)
                load_weights(self.engine.model, open_base(spec), spec, self.policy, start)
        if start:
            self.checkpointer.start_from(start)
        with self.engine.inference():
            for dataset in datasets:
                prepare_pass(self.engine.model, self.engine.objective, dataset, self.loader, self.world.ranks)


def make_loader(config: Config, args: ModelArgs | None, world: World) -> Loader:
    """The ranks of a context group get the same micro-batches, which are as many times larger."""
    assert config.train.micro_batch_tokens
    return Loader(
        world.rank // world.mesh.context,
        world.mesh.data_parallel_size,
        config.train.micro_batch_tokens * world.mesh.context,
        config.train.share_prefixes,
        config.run.seed,
        world.device,
        args.long_rope_after if args else None,
        partial(with_slice, group=world.context_group) if world.context_group else None,
    )


def build_engine(
    config: Config,
    plan: Plan,
    world: World,
    kernels: Selection,
    objective: Objective,
    optimizer: OptimizerFactory | None = None,
) -> Engine:
    """The weights are allocated, shard by shard, and not yet filled."""
    policy = plan.job.policy
    model = build_model(plan.job.args, config, policy)
    model.execution = Execution(
        kernels.model,
        recompute=plan.recompute,
        tile_tokens=tile_size(plan.micro_batch_tokens, plan.job.device_type),
        keep_attention=plan.keep_attention,
        offload_activations=plan.offload_activations,
        embedding_on_host=plan.offload_embedding,
    )
    sharding = parallelize(model, world, config.parallel, policy, reduce_once=plan.job.reduce_once)
    model.to_empty(device="cpu" if config.parallel.cpu_offload else world.device)
    return make_engine(model, sharding, config, policy, world, objective, optimizer, kernels.fused_adamw)


def make_engine(
    model: Llama | CustomModel,
    sharding: Sharding,
    config: Config,
    policy: DtypePolicy,
    world: World,
    objective: Objective,
    optimizer: OptimizerFactory | None,
    fused_adamw: bool = False,
) -> Engine:
    if optimizer and policy.trainable != torch.float32:
        logger.warning(
            "the weights are bf16, and an optimizer that rounds them to nearest loses most small updates. "
            'Unless yours rounds stochastically, use precision.policy = "bf16-mixed"'
        )
    optimizer = optimizer or (
        lambda groups: make_optimizer(groups, model, config.optimizer, policy, config.run.seed, fused_adamw)
    )
    loss_scale = LossScale() if policy.loss_scaling else None
    return Engine(model, sharding, objective, optimizer, config.optimizer, world, loss_scale)


def _lock_directory(path: str, world: World, stack: ExitStack) -> RunDirectory:
    directory = RunDirectory(path)
    with world.ranks.sync_errors():
        if world.rank == 0:
            stack.enter_context(directory.lock())
    world.check_shared(directory.path)
    return directory
