"""A new kind of layer needs no change to torchft: a toy recurrent mixer is written here, and only here."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from harness import planned_runs
from tests.support.graphs import Tape, counting
from tests.support.llamas import (
    ARGS,
    EXPERTS,
    FUSED,
    PLAIN,
    assert_near,
    checks_for,
    loss_and_gradients,
    random_batch,
    random_llama,
    replies,
    set_recompute,
    some_prompts,
)
from tests.support.runs import assert_same_run, tiny_config, train
from torchft import ConfigError, Llama, ModelError, Trainer
from torchft.distributed.shards import local_shard
from torchft.formats import source
from torchft.generation.cache import CacheBudget
from torchft.generation.prefixes import MOST_FORKS
from torchft.kernels.fused_block import FusedBlock
from torchft.memory.job import Job
from torchft.memory.planner import Plan
from torchft.model import recompute, replay, transformer
from torchft.model.args import EMBEDDING, ModelArgs
from torchft.model.execution import Kernels
from torchft.model.linear import Linear
from torchft.model.mixer import Cost, Mixer
from torchft.model.state import RecurrentState
from torchft.precision import POLICIES

HYBRID = {"n_layers": 3, "mixers": ("toy", "attention", "toy")}
RECURRENT = {"mixers": ("toy", "toy")}
MODELS = pytest.mark.parametrize("layers", [HYBRID, RECURRENT], ids=["hybrid", "recurrent"])
STOP_IDS = range(20)


class Toy(Mixer):
    """A token reads a decaying sum of earlier values: sum = decay * sum + value + echo * the last value.

    Like gated DeltaNet's, its state has two parts, and its operands two shapes and dtypes, and
    `mix` reads a weight.
    """

    module_name = "toy"
    WIDTH = 24

    def __init__(self, args, layer):
        super().__init__(args, layer)
        self.value_proj = Linear(args.dim, self.WIDTH, False)
        self.decay_proj = Linear(args.dim, 1, False)
        self.out_proj = Linear(self.WIDTH, args.dim, False)
        self.echo = torch.nn.Parameter(torch.empty(self.WIDTH))

    def project(self, x, context):
        return self.value_proj(x), (self.decay_proj(x).double() + 1).sigmoid()

    def mix(self, projected, context):
        if context.state is not None:
            return context.state(*projected)
        values, decays = projected
        start = [values.new_zeros(1, self.WIDTH)] * 2
        mixed, ends = [], []
        for segment, parent in zip(context.paths.segments, context.paths.parents, strict=True):
            nodes = slice(segment.start, segment.stop)
            parts = start if parent is None else ends[parent]
            totals, end = self.advance(parts, values[None, nodes], decays[None, nodes])
            mixed.append(totals[0])
            ends.append(end)
        return torch.cat(mixed)

    def output(self, mixed):
        return self.out_proj(mixed)

    def input_layers(self):
        return [self.value_proj, self.decay_proj]

    def new_state(self, kv_cache, earlier):
        return RecurrentState(self.advance, [(self.WIDTH,), (self.WIDTH,)], mixed_shape=(self.WIDTH,))

    def flops(self, paths):
        return 4 * self.WIDTH * sum(paths.own_lengths)

    def cost(self, itemsize, ranks=1):
        values = self.WIDTH * itemsize
        return Cost(operands=values + 8, output=values, saved=values, temporaries=2 * values)

    @classmethod
    def initial_value(cls, name, shape, generator):
        return 0.5 + torch.rand(shape, generator=generator) if name == "echo" else None

    def advance(self, parts, values, decays):
        total, last = parts
        totals = []
        for value, decay in zip(values.unbind(1), decays.float().unbind(1), strict=True):
            total = decay * total + value + self.echo * last
            last = value
            totals.append(total)
        return torch.stack(totals, 1).to(values.dtype), [total, last]


@pytest.fixture(autouse=True)
def _toy_is_a_kind_of_layer(monkeypatch):
    monkeypatch.setitem(transformer.MIXERS, "toy", Toy)


@pytest.fixture
def hybrid_source(monkeypatch):
    """Stands in for a family's row: every second layer of the model that a run opens is a toy."""
    read = source.args_from_config

    def with_toys(*args, **options):
        found = read(*args, **options)
        return replace(found, mixers=("toy", "attention") * (found.n_layers // 2), init_std=0.1)

    monkeypatch.setattr(source, "args_from_config", with_toys)


def weights_of(model):
    return {name: local_shard(weight).detach().clone() for name, weight in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("tile", [None, 7], ids=["whole", "tiles"])
def test_a_trainer_shares_its_prefixes_and_gets_each_sequences_own_gradients(
    tile, hybrid_source, tmp_path, monkeypatch
):
    stem = list(range(10, 22))
    sequences = [[*stem, 1, 2, 3], [*stem, 1, 4, 9], [*stem, 1, 4, 5, 6], [*stem[:3], 7, 8], [9, 8, 7]]
    settings = {"train.steps": 1, "train.global_batch_size": 5, "data.train_on": "all"}
    settings |= {"optimizer.lr": 1.0, "optimizer.weight_decay": 0.0, "optimizer.max_grad_norm": 1e9}
    if tile:
        monkeypatch.setitem(recompute.LARGEST_TILE, "cpu", tile)
        settings |= {"parallel.recompute": "full", "parallel.keep_attention": True}
    projected, project = [], Toy.project
    options = {"train_data": [{"input_ids": ids} for ids in sequences], "optimizer": torch.optim.SGD}
    with Trainer(tiny_config(tmp_path, overrides=settings), **options) as trainer:
        alone, before = Llama(trainer.model.args), weights_of(trainer.model)
        with monkeypatch.context() as patch:
            patch.setattr(Toy, "project", lambda *args: projected.append(len(args[1])) or project(*args))
            (metrics,) = trainer.steps()
        after = weights_of(trainer.model)
    nodes = 12 + 2 + 1 + 1 + 1 + 2  # of 49: a last token predicts nothing, and is no node
    assert max(projected) <= tile if tile else projected == [nodes]
    assert metrics.computed_tokens == nodes + len(sequences)
    assert before["model.layers.0.toy.echo"].min() >= 0.5  # the mixer's own initial value

    alone.load_state_dict(before | {"lm_head.weight": before.get("lm_head.weight", before[EMBEDDING])})
    losses = [
        F.cross_entropy(alone.logits(ids)[:-1], torch.tensor(ids[1:]), reduction="none") for ids in sequences
    ]
    loss = torch.cat(losses).mean()
    loss.backward()
    assert metrics.loss == pytest.approx(loss.item(), rel=1e-5)
    stepped = {name: before[name] - after[name] for name in before}
    assert_near(stepped, {name: weight.grad for name, weight in alone.named_parameters()}, 1e-4)


@pytest.mark.slow
def test_a_run_with_an_adapter_on_it_resumes_exactly(hybrid_source, tmp_path):
    settings = {
        "train.steps": 2,
        "train.global_batch_size": 1,
        "adapter.targets": ["toy.value_proj", "q_proj"],
    }
    train(tiny_config(tmp_path / "whole", overrides=settings))
    train(tiny_config(tmp_path / "resumed", overrides=settings), stop_at=1)
    assert len(train(tiny_config(tmp_path / "resumed", overrides=settings))) == 1
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_tiles_change_no_dropout_mask_of_its_adapters():
    llama = random_llama({"dropout": 0.3, "targets": ["toy.value_proj", "toy.out_proj", "up_proj"]}, **HYBRID)
    expected = loss_and_gradients(llama, random_batch(seed=3))
    set_recompute(llama, "full", tile_tokens=7)
    assert_near(loss_and_gradients(llama, random_batch(seed=3)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["none", "full"])
def test_its_plan_is_within_a_tenth_of_a_real_run(mode, hybrid_source, tmp_path):
    settings = {"parallel.recompute": mode, "train.steps": 1, "train.global_batch_size": 2}
    settings |= {"adapter.targets": ["toy.value_proj", "q_proj", "down_proj"]}
    planned, measured = planned_runs.planned_and_measured(planned_runs.small_config(tmp_path, {}, settings))
    assert planned == pytest.approx(measured, rel=0.1)


def plan_of(tmp_path, overrides, gib=80, **changes):
    config = tiny_config(tmp_path, overrides=overrides)
    return Plan.of(
        Job(config, replace(ARGS, **HYBRID, **changes), POLICIES["fp32"], 2, "cuda", 2**20, gib * 2**30)
    )


def test_the_planner_asks_each_layer_for_its_cost(tmp_path, monkeypatch):
    settings = {"parallel.recompute": "none", "train.global_batch_size": 1}
    usual, cost = plan_of(tmp_path, settings).usage.activations, Toy.cost
    monkeypatch.setattr(Toy, "cost", lambda *args: cost(*args)._replace(saved=cost(*args).saved + 1000))
    larger = plan_of(tmp_path, settings, init_std=1.0)  # another model, since a model's costs are cached
    assert larger.usage.activations - usual == 2 * 1000 * 2**20


@pytest.mark.slow
def test_the_planner_counts_its_state_in_generation(tmp_path):
    plan = plan_of(tmp_path, {"eval.prompts": ["a", "b"], "eval.max_tokens": ARGS.max_positions})
    keys_and_values = 3 * ARGS.max_positions * 2 * ARGS.n_kv_heads * ARGS.head_dim  # with a row for prompts
    states = (2 + MOST_FORKS + 1) * 2 * 2 * Toy.WIDTH  # two layers, of two parts each
    assert plan.most_usage.kv_cache == 4 * (keys_and_values + states)


def test_context_parallelism_is_refused_by_name_and_never_advised(tmp_path):
    with pytest.raises(ConfigError, match=r"parallel\.context.*toy layers"):
        plan_of(tmp_path, {"parallel.context": 2})
    assert "context" not in plan_of(tmp_path, {}, gib=2).advice


def test_its_flops_are_counted():
    llama, batch = random_llama(**RECURRENT), random_batch()
    toy = ARGS.dim * (2 * Toy.WIDTH + 1)
    after_mixing = ARGS.dim * Toy.WIDTH + 3 * ARGS.dim * ARGS.ffn_dim
    weights = batch.nodes * (2 * toy + 2 * 3 * ARGS.dim * ARGS.ffn_dim)
    weights -= (batch.nodes - len(batch.row_nodes)) * after_mixing  # the last block ends on the rows alone
    weights += len(batch.row_nodes) * ARGS.dim * ARGS.vocab_size
    assert llama.flops(batch) == 3 * (2 * weights + 2 * 4 * Toy.WIDTH * batch.nodes)


class Doubling(transformer.Block):
    def _add_updates(self, x, from_mixer):
        return super()._add_updates(x, 2 * from_mixer)


@dataclass(frozen=True)
class NewerArgs(ModelArgs):
    new_switch: bool = False


def with_subclass(llama):
    llama.blocks[0].__class__ = Doubling


def with_new_switch(llama):
    llama.blocks[0].args = NewerArgs(**vars(llama.args), new_switch=True)
    llama.blocks[1].args = NewerArgs(**vars(llama.args))


@pytest.mark.parametrize(
    "changes, edit",
    [
        ({"mixers": ("toy", "attention")}, None),
        (EXPERTS | {"dense_layers": (1,), "residual_scale": 0.3}, None),
        (EXPERTS | {"dense_layers": (1,), "post_norm": True}, None),
        ({}, with_subclass),
        ({}, with_new_switch),
    ],
)
def test_the_fused_block_declines_only_the_layer_that_it_does_not_know(changes, edit):
    llama, batch, fused = random_llama(kernels=PLAIN, **changes), random_batch(), []
    if edit:
        edit(llama)
    expected = loss_and_gradients(llama, batch)

    class Noting(FusedBlock):
        def __call__(self, block, x, context):
            fused.append(llama.blocks.index(block))
            return super().__call__(block, x, context)

    llama.execution.kernels = Kernels(block=Noting())
    assert_near(loss_and_gradients(llama, batch), expected)
    assert fused == [1]
    assert checks_for(**changes).block(FusedBlock(), FUSED.attention) is None


def test_the_check_of_decoding_runs_each_kind_of_layer(monkeypatch):
    calls, output = [], Toy.output
    monkeypatch.setattr(Toy, "output", lambda *args: calls.append(1) or output(*args))
    assert checks_for(n_layers=4, mixers=("attention",) * 3 + ("toy",)).graph(Tape, FUSED) is None
    assert calls


def test_an_unknown_kind_of_layer_is_named():
    with pytest.raises(ModelError, match="layer 1 is of the kind 'mamba', and torchft knows attention"):
        random_llama(mixers=("attention", "mamba"))


@torch.no_grad()
def rerun_reply(llama, prompt, max_tokens):
    """The greedy reply, with no state: the whole sequence is computed again for each token."""
    reply = []
    while len(reply) < max_tokens and not (reply and reply[-1] in STOP_IDS):
        reply.append(int(llama.logits(prompt + reply)[-1].argmax()))
    return reply


def computed_tokens(llama, prompts, **options):
    """How many tokens of the prompts are computed, and the first token of each reply."""
    counts = []
    hook = llama.register_forward_pre_hook(lambda _, args: counts.append(len(args[0].tokens)))
    found = replies(llama, prompts, 1, **options)
    hook.remove()
    return sum(counts), found


@MODELS
def test_it_generates_what_running_the_whole_sequence_again_does(layers):
    llama, prompts = random_llama(**layers), some_prompts(9)
    expected = [rerun_reply(llama, prompt, 8) for prompt in prompts]
    assert len(set(map(len, expected))) > 2  # so rows end at different times, and others move
    for budget in (10**6, 2048), (330, 7), (1, 2048):  # all at once; few rows and short chunks; one row
        assert replies(llama, prompts, 8, stop_ids=STOP_IDS, budget=budget) == expected


@pytest.mark.parametrize("budget", [(10**6, 2048), (100, 7)])
def test_a_system_prompt_and_each_question_are_computed_once_for_all_replies(budget):
    llama = random_llama(**HYBRID)
    prompts = [[9] * 20 + [question] * 10 for question in range(3) for _ in range(4)]
    count, found = computed_tokens(llama, prompts, budget=budget)
    assert count == 20 + 3 * 9 + 12  # each reply computes its prompt's last token, for the logits
    assert found == [rerun_reply(llama, prompt, 1) for prompt in prompts]


def test_with_more_forks_than_are_kept_the_one_that_saves_least_is_computed_again():
    llama, forks = random_llama(**HYBRID), [10 * number for number in range(1, MOST_FORKS + 1)]
    prompts = [[1] * 50, *([1] * fork + [2] for fork in [*forks, 12])]
    count, found = computed_tokens(llama, prompts)
    assert count == 50 + len(forks) + (12 - 10 + 1)
    assert found == [rerun_reply(llama, prompt, 1) for prompt in prompts]


def test_recording_a_graph_does_not_advance_the_state(monkeypatch):
    monkeypatch.setattr(replay, "runs_user_code", lambda _: False)  # as if Toy were in torchft
    prompts, recorded = some_prompts(6), []
    llama = random_llama(kernels=replace(FUSED, graph=counting(Tape, recorded)), **HYBRID)
    assert replies(llama, prompts, 8, stop_ids=STOP_IDS) == [rerun_reply(llama, x, 8) for x in prompts]
    assert len(recorded) > 1
    assert checks_for(**HYBRID).graph(Tape, FUSED) is None


@MODELS
def test_its_state_is_counted_for_each_sequence_and_attentions_for_each_token(layers):
    per_token = layers["mixers"].count("attention") * 2 * ARGS.n_kv_heads * ARGS.head_dim * 2
    per_sequence = 2 * 2 * Toy.WIDTH * 4  # in fp32
    five_rows = 6 * 128 * per_token + (5 + MOST_FORKS + 1) * per_sequence
    for most_bytes, rows in (five_rows, 5), (five_rows - 1, 4), (0, 0):
        budget = CacheBudget.of(random_llama(**layers), torch.bfloat16, most_bytes)
        assert (budget.size, budget.rows(100)) == ((per_token, per_sequence), rows)
