"""One class for each TOML section. A key's docstring is its line in `--help` and in the reference."""

import difflib
import re
from collections.abc import Callable
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
SetName = Annotated[str, Field(pattern=r"^[\w-]+$")]
DtypeName = Literal["fp32", "bf16", "fp16"]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LayerKind = Literal[Projection, "qkv_proj", "gate_up_proj", "gate"]  # the last is a router
Rank = Annotated[int, Field(gt=0, le=2**14)]

# Where data.max_seq_len is unset: the pieces of plain text, and the length to assume without data or a model.
USUAL_SEQ_LEN = 2048


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(f"(?:{pattern})")
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error.msg}") from None
    except (OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression that Python can compile: {error}") from None
    return pattern


Pattern = Annotated[str, Field(min_length=1), AfterValidator(_check_pattern)]


SCORERS = ("exact_match", "contains", "last_number", "math", "valid_json")


def split_scorers(metrics: object) -> object:
    """As typed on the command line: one text with commas. One inside a file's path is left alone."""
    match metrics:
        case str(text) | [str(text)]:
            return re.findall(rf"\s*({'|'.join(SCORERS)}|.+?\.py:\w+|[^,]+?)\s*(?:,|$)", text) or [text]
    return metrics


def scorer_name(entry: str) -> str:
    return entry.rpartition(":")[2]


def check_scorers(key: str, entries: list[str], is_taken: Callable[[str], bool] = lambda _: False) -> None:
    names = []
    for entry in entries:
        if entry not in SCORERS and not re.fullmatch(r".+\.py:[^\W\d]\w*", entry):
            raise ValueError(
                f"{key} has {entry}. A scorer is FILE.py:FUNCTION, or one of {', '.join(SCORERS)}"
            )
        if (name := scorer_name(entry)) in names or is_taken(name):
            raise ValueError(f"{key}: the name {name} is taken. Give each scorer a name of its own")
        names.append(name)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class RunConfig(Section):
    dir: Text
    """Where the run is kept. Default: runs/<config name>; required when the config comes from no file."""
    seed: NonNegativeInt = 0
    """Decides the data order, the evaluation split, dropout and random weights."""
    allow_changes: bool = False
    """Resume although the learning rate, the batch size or the like has changed."""
    max_minutes: PositiveFloat | None = None
    """Save and stop before this much wall-clock time has passed."""


class ModelConfig(Section):
    source: Text
    """A hub name, a Hugging Face folder or a Meta folder."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Random weights need only the source's config and tokenizer."""
    revision: Text | None = None
    """The hub branch, tag or commit. It is pinned to a commit when the run starts."""
    tokenizer: Text | None = None
    """A hub name, folder or file to take the tokenizer from. Default: the source."""
    tokenizer_version: Annotated[int, Field(ge=1, le=2)] = 2
    """2 reads the tokenizer's files as transformers does. A run that began with torchft 0.1 keeps 1."""
    chat_template: Text | None = None
    """A .jinja file to use in place of the tokenizer's chat template."""
    template_args: dict[Text, JsonValue] = {}
    """Variables for the chat template, as in { enable_thinking = false }. A record's own win."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen projections in 4 bits (QLoRA). Needs an adapter."""
    add_tokens: list[Text] = []
    """New tokens, added to the tokenizer and the embeddings. They are read as tokens in the data."""


class AdapterConfig(Section):
    rank: Rank = 16
    """The LoRA rank. Without an [adapter] section or an --adapter.* override, all weights train."""
    alpha: PositiveFloat = 32.0
    """The adapter's output is scaled by alpha / rank."""
    dropout: BelowOne = 0.0
    """Dropout on the adapter's input. It is turned off for DPO, IPO, KTO and GRPO."""
    targets: Annotated[list[Pattern], Field(min_length=1)] = list(get_args(Projection))
    """Projections, layers such as "layers.3.mlp.up_proj", or regular expressions. Or "all-linear"."""
    rank_pattern: dict[Pattern, Rank] = {}
    """Other ranks for some layers, as in { v_proj = 64 }. The first key that names a layer counts."""
    alpha_pattern: dict[Pattern, PositiveFloat] = {}
    """Other alphas for some layers, given like adapter.rank_pattern."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank) instead (rank-stabilized LoRA)."""
    dora: bool = False
    """Also train the length of each row of the adapted weights (DoRA)."""
    also_train: list[Literal["embed_tokens", "lm_head", "norm"]] = []
    """Base weights that train beside the adapter."""
    train_tokens: list[NonNegativeInt] | None = None
    """Ids whose embedding and head rows train. Default: added tokens, and any the base never learned."""
    init_from: Text | None = None
    """A PEFT adapter (folder or hub name) to go on training. Its settings are the defaults here."""

    @field_validator("targets", mode="before")
    @classmethod
    def _expand(cls, targets: object) -> object:
        if targets in ("all-linear", ["all-linear"]):
            return list(get_args(Projection))
        if isinstance(targets, list) and len(targets) == 1 and isinstance(targets[0], str):
            names = targets[0].removeprefix("[").removesuffix("]")  # a flag's q_proj,v_proj is one text
            return re.split(", *", names) if re.fullmatch(r"[\w.]+(, *[\w.]+)*", names) else targets
        return targets

    @field_validator("train_tokens")
    @classmethod
    def _drop_repeats(cls, ids: list[int] | None) -> list[int] | None:
        return ids and list(dict.fromkeys(ids))

    @field_validator("targets")
    @classmethod
    def _refuse_misspellings(cls, targets: list[str]) -> list[str]:
        for target in targets:
            if target.isidentifier() and target not in get_args(LayerKind):
                (nearest,) = difflib.get_close_matches(target, get_args(LayerKind), n=1, cutoff=0)
                raise ValueError(f"no layer is called {target!r}. Did you mean {nearest!r}")
        return targets


class DataConfig(Section):
    train: Text | list[Text] | None = None
    """A file, folder or glob, or a list of them. Required, unless records are given to the Trainer."""
    weights: list[PositiveFloat] | None = None
    """For each entry of data.train, its share of an epoch. Default: each example once."""
    weights_by: Literal["examples", "tokens"] = "examples"
    """What data.weights are shares of."""
    eval: Text | list[Text] | dict[SetName, Text | list[Text]] | None = None
    """Held-out data, given like data.train; or a table of named sets, each of which gets its own loss."""
    eval_fraction: BelowOne = 0.0
    """The share of data.train to hold out, in place of data.eval."""
    prompt: Text | None = None
    """Builds the user's turn from any columns, as in "{question}"."""
    completion: Text | None = None
    """Builds the assistant's turn, as in "{answer}". GRPO needs it only for scorers that compare."""
    rejected: Text | None = None
    """For DPO: builds the rejected reply, where data.completion builds the chosen one."""
    system: Text | None = None
    """Builds the system turn, for chats that have none."""
    ignore_columns: list[Text] = []
    """Columns to read the records without, such as a `context` or a `label` that is no part of the task."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a sequence; for GRPO, in a prompt. Default: the model's context."""
    train_on: Literal["assistant", "last_turn", "all"] = "assistant"
    """The tokens of a chat that the loss covers."""
    special_tokens: Literal["auto", "text", "parse"] = "auto"
    """Whether a special token's spelling is text, or that token. "auto": a token in rendered text alone."""
    overlong: Literal["turns", "truncate", "drop", "error"] | None = None
    """What to do with a record over data.max_seq_len. Default: "turns", and an error if a tenth is lost."""
    bad_records: Literal["error", "skip"] = "error"
    """Stop at a record that cannot be used, or count it and go on."""
    shuffle: bool = True
    """Take each epoch in a new order."""
    template_date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")] | None = None
    """The date (YYYY-MM-DD) that a chat template sees. Default: the day the run starts."""
    cache_dir: Text | None = None
    """Where tokenized data is kept. Default: $TORCHFT_CACHE, or ~/.cache/torchft."""

    @property
    def assumed_seq_len(self) -> int:
        """The length of sequence to plan for, where no data has been read."""
        return self.max_seq_len or USUAL_SEQ_LEN

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("set data.eval or data.eval_fraction, not both")
        if self.rejected and not self.prompt:
            raise ValueError("data.rejected goes with data.prompt and data.completion: set all three")
        if self.weights_by == "tokens" and self.weights is None:
            raise ValueError('data.weights_by = "tokens" needs data.weights')
        entries = len(self.train) if isinstance(self.train, list) else 1
        if self.weights is not None and len(self.weights) != entries:
            raise ValueError(f"data.weights needs one number for each of the {entries} entries of data.train")
        return self


class TrainConfig(Section):
    objective: Literal["sft", "dpo", "kto", "distill", "grpo"] = "sft"
    """Learn from replies, chosen/rejected pairs, replies labelled good or bad, a teacher, or rewards."""
    dpo_loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """The loss on pairs. simpo and orpo have no reference model."""
    dpo_beta: PositiveFloat = 0.1
    """How firmly DPO, IPO and KTO hold the model to its start; ORPO's lambda; SimPO's beta (default 2)."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which SimPO wants the chosen reply's reward to lead."""
    global_batch_size: PositiveInt = 32
    """Examples in a step, over all ranks. For GRPO, prompts."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens that a rank holds at once; changes speed and memory only. Default: chosen for the device."""
    epochs: Annotated[int, Field(gt=0, le=10**12)] | Annotated[float, Field(gt=0, le=10**12)] = 1
    """Passes over the data. A fraction of the last is rounded up to whole steps."""
    steps: NonNegativeInt | None = None
    """Optimizer steps. When set, it alone decides the length."""
    share_prefixes: bool = True
    """Compute a prefix that examples have in common once."""
    deterministic: bool = False
    """Use deterministic CUDA kernels, for a bit-identical resume. Turns compile off by default."""
    max_skipped_steps: PositiveInt = 5
    """Stop after this many steps in a row with a non-finite loss or gradient."""


class KTOConfig(Section):
    desirable_weight: PositiveFloat = 1.0
    """The weight of a good reply's loss."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of a bad reply's loss. With neither set, they even out kinds that differ over twofold."""


class DistillConfig(Section):
    teacher: Text | None = None
    """A model with the same vocabulary: whatever model.source takes, an adapter or a run. Required."""
    revision: Text | None = None
    """The teacher's hub branch, tag or commit."""
    quantize: Literal["nf4"] | None = None
    """Hold the teacher's projections in 4 bits."""
    divergence: Literal["forward", "reverse"] = "forward"
    """forward is KL(teacher, student), and reverse is KL(student, teacher)."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits in the divergence, which is then multiplied by its square."""
    kl_weight: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The divergence's share of the loss. The rest is the cross-entropy of the data's own tokens."""


class GRPOConfig(Section):
    rewards: list[Text] = []
    """Scorers, as in eval.metrics. Required, unless functions are given to the Trainer."""
    reward_weights: list[float] | None = None
    """A reply's reward is the sum of its scores times these. Default: 1 each."""
    generations: Annotated[int, Field(ge=2)] = 8
    """Replies to each prompt: a group."""
    max_tokens: PositiveInt = 512
    """The longest reply. It is also the default of eval.max_tokens."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in sampling and in the loss."""
    stop: list[Text] = []
    """Texts that end a reply, and that scorers do not see. It is also the default of eval.stop."""
    scale_rewards: bool = True
    """Divide advantages by the standard deviation of the group's rewards."""
    mask_truncated: bool = False
    """Leave replies that were cut at grpo.max_tokens out of the loss."""
    iterations: PositiveInt = 1
    """Optimizer updates on a step's replies."""
    epsilon: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Updates after the first clip a token's probability ratio to within this of 1."""
    epsilon_high: PositiveFloat | None = None
    """Another bound above 1, such as DAPO's 0.28. Default: grpo.epsilon."""
    beta: NonNegativeFloat = 0.0
    """The KL penalty, toward the model that the run starts from."""
    log_groups: NonNegativeInt = 1
    """How many of each step's groups are kept in rollouts.jsonl."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _split_names(cls, rewards: object) -> object:
        if isinstance(rewards, list) and any(map(callable, rewards)):
            raise ValueError("a config holds names. Give functions to the Trainer, as rewards=[...]")
        return split_scorers(rewards)

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_scorers("grpo.rewards", self.rewards)
        return self


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    """The optimizer. The library takes any other as a factory."""
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Default: 2e-5, or 2e-4 with an adapter; lower for most other objectives."""
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decay rates of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, never on norms or biases."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0: no clipping."""


class ScheduleConfig(Section):
    kind: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate falls after warm-up. wsd holds it, then lowers it linearly."""
    warmup_fraction: Fraction = 0.03
    """The share of the steps over which the learning rate rises, rounded up."""
    warmup_steps: NonNegativeInt | None = None
    """The warm-up in steps, in place of schedule.warmup_fraction."""
    decay_fraction: Fraction = 0.2
    """For wsd: the share of the steps over which the learning rate falls."""
    min_lr_fraction: Fraction = 0.0
    """The floor that the learning rate falls toward, as a share of optimizer.lr."""


class PrecisionConfig(Section):
    policy: Literal["auto", "fp32", "bf16-mixed", "bf16-pure", "fp16-mixed", "fp8-mixed"] = "auto"
    """A row of the dtype table. auto: bf16-mixed on a GPU with bf16, else fp16-mixed; fp32 on a CPU."""
    frozen: DtypeName | None = None
    """The dtype of frozen weights, in place of the policy's."""
    trainable: DtypeName | None = None
    """The dtype of trainable weights, in place of the policy's."""
    compute: DtypeName | None = None
    """The dtype of activations and matmuls, in place of the policy's."""
    reduce: DtypeName | None = None
    """The dtype in which gradients are summed over ranks, in place of the policy's."""
    optimizer: DtypeName | None = None
    """The dtype of the optimizer's moments, in place of the policy's."""
    loss_scaling: bool | None = None
    """Whether the loss is scaled. Default: where compute is fp16."""


class ParallelConfig(Section):
    replicate: PositiveInt = 1
    """Copies of the model, each sharded over its share of the ranks. Above 1: HSDP."""
    context: PositiveInt = 1
    """Ranks that share each micro-batch's tokens (Ulysses context parallelism), for long sequences."""
    recompute: Literal["auto", "none", "selective", "full"] = "auto"
    """Activation checkpointing. auto: the least that fits."""
    keep_attention: bool | None = None
    """Recomputed blocks keep attention's output. Default: for long sequences, where there is room."""
    offload_activations: bool | None = None
    """Recomputed blocks' inputs wait in host memory. Default: only where memory needs it."""
    offload_embedding: bool | None = None
    """Keep a frozen, untied embedding in host memory. Default: where blocks would be recomputed without."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    reshard_after_forward: bool | None = None
    """Free a block's gathered weights after each use. Default: only where memory needs it."""
    compile: bool | None = None
    """Compile the blocks, the loss and bf16 AdamW with torch.compile. Default: on for CUDA."""
    timeout_seconds: Annotated[float, Field(gt=0, le=10**9)] = 600.0
    """How long a rank may be silent before the job fails."""


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = None
    """Save after every so many steps."""
    every_minutes: NonNegativeFloat = 15.0
    """Save when this long has passed since the last save. 0: never by the clock."""
    on_best: bool | None = None
    """At the best evaluation so far, true saves a checkpoint and false nothing. Default: the weights."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay. The best by eval.best stays too."""
    background: bool = True
    """Write while training goes on, from a copy in host memory."""
    save_optimizer: bool = True
    """false makes checkpoints smaller, but an exact resume impossible."""
    missing_optimizer: Literal["error", "reset"] = "error"
    """What a resume does when the checkpoint has no optimizer state."""
    init_from: Text | None = None
    """A checkpoint or run whose model starts this new run. Its [model] and [adapter] are the defaults."""
    mirror: Text | None = Field(default=None, repr=False)
    """An fsspec URL, such as s3://bucket/run, that gets a copy of the run. An empty disk resumes from it."""


class EvalConfig(Section):
    every_steps: PositiveInt | None = None
    """Default: after each epoch. There is also one before the first step and after the last."""
    prompts: list[Text] = []
    """Prompts to answer at each evaluation."""
    max_tokens: PositiveInt | None = None
    """The longest reply. Default: twice the longest held-out one, and 256 or more, by scorer and model."""
    stop: list[Text] = []
    """Texts that end a reply, and are left out of it."""
    metrics: list[Text] = []
    """Scorers of replies: exact_match, contains, last_number, math, valid_json or FILE.py:FUNCTION."""
    best: Text = "loss"
    """What decides the best step, for checkpoints and eval.patience: loss (GRPO: reward), or a metric."""
    patience: PositiveInt | None = None
    """Finish the run after this many evaluations in a row that do not improve on the best."""
    cache_tokens: PositiveInt | None = None
    """Tokens in a rank's KV cache for generation; changes speed and memory only. Default: what fits."""

    @field_validator("metrics", mode="before")
    @classmethod
    def _split_names(cls, metrics: object) -> object:
        return split_scorers(metrics)

    @model_validator(mode="after")
    def _check(self) -> Self:
        taken = re.compile(r"loss|perplexity|(loss|eval)_.*")
        check_scorers("eval.metrics", self.metrics, lambda name: bool(taken.fullmatch(name)))
        return self


class ExportConfig(Section):
    final: bool = True
    """Write export/ when the run finishes."""


class LogConfig(Section):
    tensorboard: bool = False
    """Write TensorBoard events under the run directory."""
    wandb_project: Text | None = None
    """Log to this Weights & Biases project."""
    mlflow_experiment: Text | None = None
    """Log to this MLflow experiment, on the server that MLFLOW_TRACKING_URI names."""


class ProfileConfig(Section):
    steps: list[PositiveInt] = []
    """The steps to record with torch.profiler, as traces under the run directory."""
