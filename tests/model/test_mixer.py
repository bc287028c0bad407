"""A new kind of layer needs no change to torchft: a toy recurrent mixer is written here, and only here."""

from dataclasses import replace

import pytest
import torch

from tests.support.graphs import Tape, counting
from tests.support.llamas import ARGS, FUSED, checks_for, random_llama, replies, some_prompts
from torchft.generation.cache import CacheBudget
from torchft.generation.prefixes import MOST_FORKS
from torchft.model import replay, transformer
from torchft.model.linear import Linear
from torchft.model.mixer import Mixer
from torchft.model.state import RecurrentState

HYBRID = {"n_layers": 3, "mixers": ("toy", "attention", "toy")}
RECURRENT = {"mixers": ("toy", "toy")}
MODELS = pytest.mark.parametrize("layers", [HYBRID, RECURRENT], ids=["hybrid", "recurrent"])
STOP_IDS = range(20)


class Toy(Mixer):
    """A token reads a decaying sum of the values before it: sum = decay * sum + value + the last value / 2.

    Like gated DeltaNet's, its state has two parts, and its operands two shapes and dtypes.
    """

    module_name = "toy"
    WIDTH = 24

    def __init__(self, args, layer):
        super().__init__(args, layer)
        self.value_proj = Linear(args.dim, self.WIDTH, False)
        self.decay_proj = Linear(args.dim, 1, False)
        self.out_proj = Linear(self.WIDTH, args.dim, False)

    def project(self, x, context):
        return self.value_proj(x), (self.decay_proj(x).double() + 1).sigmoid()

    def mix(self, projected, context):
        if context.state is not None:
            return context.state(*projected)
        paths = context.paths
        values, decays = (x.split(paths.lengths) for x in paths.gather(*projected))
        zeros = [torch.zeros(1, self.WIDTH)] * 2
        scanned = [self.advance(zeros, v[None], d[None])[0][0] for v, d in zip(values, decays, strict=True)]
        return torch.cat([path[-own:] for path, own in zip(scanned, paths.own_lengths, strict=True)])

    def output(self, mixed):
        return self.out_proj(mixed)

    def input_layers(self):
        return [self.value_proj, self.decay_proj]

    def new_state(self, kv_cache, earlier):
        return RecurrentState(self.advance, [(self.WIDTH,), (self.WIDTH,)], mixed_shape=(self.WIDTH,))

    @staticmethod
    def advance(parts, values, decays):
        total, last = parts
        totals = []
        for value, decay in zip(values.unbind(1), decays.float().unbind(1), strict=True):
            total = decay * total + value + last / 2
            last = value
            totals.append(total)
        return torch.stack(totals, 1).to(values.dtype), [total, last]


@pytest.fixture(autouse=True)
def _toy_is_a_kind_of_layer(monkeypatch):
    monkeypatch.setitem(transformer.MIXERS, "toy", Toy)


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
    five_rows = 6 * 100 * per_token + (5 + MOST_FORKS + 1) * per_sequence
    for most_bytes, rows in (five_rows, 5), (five_rows - 1, 4), (0, 0):
        budget = CacheBudget.of(random_llama(**layers), torch.bfloat16, most_bytes)
        assert (budget.size, budget.rows(100)) == ((per_token, per_sequence), rows)
