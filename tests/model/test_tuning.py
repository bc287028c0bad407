"""Recomputation and compile change memory and speed only."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.llamas import ARGS, assert_near, kept_bytes, loss_and_gradients, random_batch, random_llama
from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config, train
from torchft.data.batches import build_micro_batch
from torchft.errors import TrainingError
from torchft.model.generation import generate
from torchft.model.tuning import compile_blocks, set_recompute

MODELS = {
    "full": {"qkv_bias": True},
    "qlora with dropout": {"adapter": {"dropout": 0.2}, "quantize": True},
}


@pytest.fixture(autouse=True)
def _no_compiled_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_recomputation_changes_no_bit_and_keeps_less(options):
    llama, batch, results, kept = random_llama(n_layers=4, **options), random_batch(), [], []
    for mode in ("none", "selective", "full"):
        set_recompute(llama, mode)
        results.append(loss_and_gradients(llama, batch))
        kept.append(kept_bytes(llama, batch))
    assert_near(results[1], results[0], tolerance=0)
    assert_near(results[2], results[0], tolerance=0)
    assert kept[1] < 0.7 * kept[0] and kept[2] < 0.25 * kept[0]


def kept_by_a_block(batch, prepare=lambda llama: None, **options):
    """The bytes that one more block adds."""
    llamas = [random_llama(n_layers=layers, **options) for layers in (2, 3)]
    for llama in llamas:
        prepare(llama)
    return kept_bytes(llamas[1], batch) - kept_bytes(llamas[0], batch)


# Two norms' inputs, gate and up, queries and their results, keys and values, and the softmax denominators.
KEPT_FLOATS = (
    2 * ARGS.dim + 2 * ARGS.ffn_dim + 2 * (ARGS.n_heads + ARGS.n_kv_heads) * ARGS.head_dim + ARGS.n_heads
)


@pytest.mark.parametrize("options, extra", [({}, 0), ({"adapter": {}, "quantize": True}, 7 * 4)])
def test_a_block_keeps_no_weight_and_no_projection_input(options, extra):
    batch = random_batch()
    assert kept_by_a_block(batch, **options) == 4 * batch.nodes * (KEPT_FLOATS + extra)


@pytest.mark.slow
def test_a_compiled_block_keeps_no_more():
    batch, options = random_batch(), {"adapter": {}, "quantize": True}
    compiled = kept_by_a_block(
        batch, lambda llama: compile_blocks(llama, "aot_eager_decomp_partition"), **options
    )
    assert compiled <= 1.1 * kept_by_a_block(batch, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, graphs", [(MODELS["full"], 2), (MODELS["qlora with dropout"], 4)], ids=MODELS
)
def test_token_counts_seeds_and_recomputation_cause_no_recompile(options, graphs):
    """`compile_blocks` allows no graph break. With an adapter, the first block's input needs no gradient."""
    eager, compiled = (random_llama(n_layers=3, **options) for _ in range(2))
    counter = CompileCounterWithBackend("aot_eager")
    compile_blocks(compiled, counter)
    batches = [random_batch((9 + 30 * seed, 14, 5), seed=seed, share=seed != 2) for seed in range(4)]
    for index, batch in enumerate([*batches, build_micro_batch([], share=True, seed=0)]):
        set_recompute(compiled, "selective" if index % 2 else "none")
        assert_near(loss_and_gradients(compiled, batch), loss_and_gradients(eager, batch))
    assert 0 < counter.frame_count <= graphs
    assert compiled.state_dict().keys() == eager.state_dict().keys()

    seen = counter.frame_count
    reply = generate(compiled, [1, 2, 3], max_tokens=5, temperature=0, stop_ids=[], seed=0, device="cpu")
    assert len(list(reply)) == 5
    assert counter.frame_count == seen


@pytest.mark.slow
def test_compiled_blocks_train_alike_when_they_are_sharded_and_recomputed(tiny_model, tmp_path):
    def losses(compiled):
        from torchft.parallel import sharding

        sharding.compile_blocks = partial(compile_blocks, backend="aot_eager")
        layout = {"compile": compiled, "reshard_after_forward": True, "recompute": "selective"}
        overrides = {f"parallel.{key}": value for key, value in layout.items()}
        return [
            metrics.loss for metrics in train(tiny_config(tmp_path / str(compiled), tiny_model, overrides))
        ]

    eager, compiled = run_ranks(2, lambda: [losses(False), losses(True)], join=True)[0]
    assert compiled == pytest.approx(eager, rel=1e-5)


def test_a_compiler_that_fails_is_reported_with_the_way_around_it():
    def without_compiler(graph, inputs):
        raise FileNotFoundError("no g++")

    llama = random_llama()
    compile_blocks(llama, without_compiler)
    with pytest.raises(TrainingError, match=r"parallel\.compile = false"):
        loss_and_gradients(llama, random_batch())
