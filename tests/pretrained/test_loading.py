import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support.models import write_tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_bits, difference, reference_model, tensors_in
from tests.support.runs import tiny_config
from torchft.distributed.ranks import Ranks
from torchft.errors import ModelError
from torchft.formats import weights as weights_module
from torchft.formats.weights import combine_hashes, fingerprint, hash_shard
from torchft.model.args import EMBEDDING, HEAD
from torchft.model.recipe import ModelRecipe
from torchft.precision import resolve_policy
from torchft.pretrained import loading
from torchft.pretrained.loading import copy_weights, open_base
from torchft.pretrained.saved_model import load_model
from torchft.pretrained.spec import open_spec


def starting_weights(config, mesh_shape=None):
    """The whole of each weight that a run starts from, and the fingerprint of its base."""
    spec, policy = open_spec(config), resolve_policy(config.precision, "cpu")
    base, model = open_base(spec), ModelRecipe.trained(config, spec.args).build(policy)
    if mesh_shape:
        weights_module._PIECE_ELEMENTS = 500  # this process is a rank of its own
        names = ("replicate", "shard")[-len(mesh_shape) :]
        fully_shard(model, mesh=init_device_mesh("cpu", mesh_shape, mesh_dim_names=names))
    copy_weights(model.to_empty(device="cpu"), loading.starting_weights(base, spec), policy)
    whole = {name: (p.full_tensor() if mesh_shape else p).detach() for name, p in model.named_parameters()}
    ranks = Ranks(alone=not mesh_shape)
    return whole, combine_hashes(ranks.all_gather(hash_shard(base, ranks.rank, ranks.size)))


def with_tensors(tiny_model, folder, tensors):
    shutil.copytree(tiny_model, folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_any_ranks_start_from_the_same_weights(tiny_model, mesh_shape):
    # A rank of 1 leaves some ranks with no rows; the added tokens lie in the last rank's.
    adapter = {"adapter.rank": 1, "model.add_tokens": ["<a>", "<b>"]}
    configs = [
        tiny_config("run"),
        tiny_config("run", None, adapter),
        tiny_config("run", tiny_model, adapter | {"model.quantize": "nf4", "precision.policy": "bf16-mixed"}),
    ]
    size = torch.Size(mesh_shape).numel()
    for results in run_ranks(size, lambda: [starting_weights(config, mesh_shape) for config in configs]):
        for config, (weights, identity) in zip(configs, results, strict=True):
            alone, identity_alone = starting_weights(config)
            assert_same_bits(weights, alone)
            assert identity == identity_alone


def test_random_weights_follow_the_seed():
    first, other = (starting_weights(tiny_config("run", None, {"run.seed": seed})) for seed in (0, 1))
    assert first[1] != other[1] and not first[0][HEAD].equal(other[0][HEAD])


@pytest.mark.slow
def test_smollm2_gives_transformers_logits(smollm2):
    tokens = torch.randint(49152, (96,), generator=torch.Generator().manual_seed(0))
    assert difference(load_model(smollm2, device="cpu"), reference_model(smollm2), tokens) < 1e-4


def test_the_fingerprint_is_of_the_content(tiny_model, tmp_path):
    def of(folder):
        return fingerprint(open_base(open_spec(tiny_config("run", folder))))

    assert of(write_tiny_model(tmp_path / "sharded", max_shard_size="100KB")) == of(tiny_model)
    tensors = tensors_in(tiny_model)
    tensors[HEAD].view(torch.int32)[-1, -1] ^= 1
    assert of(with_tensors(tiny_model, tmp_path / "changed", tensors)) != of(tiny_model)


def test_added_tokens_start_at_the_mean_row(tiny_model):
    weights, _ = starting_weights(tiny_config("run", tiny_model, {"model.add_tokens": ["<a>", "<b>"]}))
    for name in (EMBEDDING, HEAD):
        old = tensors_in(tiny_model)[name]
        assert weights[name][:259].equal(old)
        torch.testing.assert_close(weights[name][259:], old.mean(0).expand(2, -1))


def test_spare_rows_are_used_and_too_few_are_refused(tiny_model, tmp_path):
    def inputs_with(vocab_size):
        file = shutil.copytree(tiny_model, tmp_path / str(vocab_size)) / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"vocab_size": vocab_size}))
        return open_spec(tiny_config("run", file.parent, {"model.add_tokens": ["<a>"]}))

    assert inputs_with(320).args.vocab_size == 320
    with pytest.raises(ModelError, match="only 258 rows"):
        inputs_with(258)


def test_a_length_past_the_context_gets_a_warning(caplog):
    spec = open_spec(tiny_config("run"))
    spec.check_length(2048)
    assert not caplog.records
    spec.check_length(2049)
    assert "more than the 2048" in caplog.text


def test_narrowing_is_logged(tiny_model, caplog):
    caplog.set_level(logging.INFO, "torchft")
    starting_weights(tiny_config("run", tiny_model, {"precision.policy": "bf16-mixed"}))
    assert "narrowed" not in caplog.text
    starting_weights(tiny_config("run", tiny_model, {"precision.policy": "bf16-mixed", "adapter.rank": 2}))
    assert "21 tensors are narrowed from fp32 to bf16" in caplog.text


@pytest.mark.parametrize("overrides", [{}, {"adapter.rank": 2}, {"adapter.rank": 2, "model.quantize": "nf4"}])
def test_a_weight_that_overflows_fp16_is_refused(tiny_model, tmp_path, overrides):
    tensors = tensors_in(tiny_model)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = -70_000
    source = with_tensors(tiny_model, tmp_path / "large", tensors)
    with pytest.raises(ModelError, match=r"up_proj\.weight holds 7e\+04.*bf16-mixed"):
        starting_weights(tiny_config("run", source, {"precision.policy": "fp16-mixed"} | overrides))
