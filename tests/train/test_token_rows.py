"""The rows of added and untrained tokens, which train with an adapter."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support.families import FAMILIES, write_family
from tests.support.models import write_tiny_model
from tests.support.reference import (
    TOKENS,
    difference,
    reference_model,
    tensors_in,
    with_adapter,
    write_adapter,
)
from tests.support.runs import assert_same_run, logged, tiny_config, train
from torchft import ConfigError, ModelError, Trainer, export, load_model
from torchft.model.args import EMBEDDING, HEAD

START, END = 257, 258  # <|im_start|> and <|im_end|>
ADDED = {"adapter.rank": 2, "model.add_tokens": ["<yes>", "<no>"], "train.global_batch_size": 3}
RECORDS = [{"prompt": f"{n}<no>?", "completion": "<yes>" if n % 3 else "<no>"} for n in range(6)]
WITH_ADDED = torch.cat([TOKENS, torch.arange(256, 261)])


def chosen_tokens(folder, source, overrides, records=RECORDS):
    with Trainer(tiny_config(folder, source, {"adapter.rank": 2} | overrides), train_data=records) as trainer:
        return trainer.config.adapter.train_tokens


def test_only_tokens_that_the_data_needs_and_the_base_lacks_are_chosen(tmp_path):
    source, run = write_tiny_model(tmp_path / "source"), tmp_path / "run"
    assert chosen_tokens(run, source, {}) is None
    tensors = tensors_in(source)
    tensors[HEAD][[START, END]] = tensors[HEAD][256] + 1e-4  # START is never a label, so it can stay
    save_file(tensors, source / "model.safetensors")
    assert chosen_tokens(run, source, {}) == [END]
    assert chosen_tokens(run, source, {}, [{"input_ids": [1, 2, 3]}]) is None
    tensors[EMBEDDING][START] *= 1e-20
    save_file(tensors, source / "model.safetensors")
    assert chosen_tokens(run, source, ADDED) == [START, END, 259, 260]
    assert chosen_tokens(run, source, {"adapter.also_train": ["embed_tokens", "lm_head"]}) is None
    with pytest.raises(ConfigError, match="train_tokens has the id 259"):
        chosen_tokens(run, source, {"adapter.train_tokens": [259]})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["olmo2", "smollm3", "gemma3"])  # untied, tied, and with images
def test_just_those_rows_train_and_every_export_has_them(tmp_path, family):
    source, run = write_family(tmp_path / "source", FAMILIES[family]), tmp_path / "run"
    train(tiny_config(run, source, ADDED), train_data=RECORDS)
    model, before = load_model(run), reference_model(source)
    merged = reference_model(export(run, tmp_path / "merged", merge=True))
    assert difference(model, merged, WITH_ADDED) < 1e-4
    for matrix in "get_input_embeddings", "get_output_embeddings":
        old, new = (getattr(each, matrix)().weight for each in (before, merged))
        assert new[:259].equal(old) and (new[259] - new[260]).abs().max() > 1e-3

    adapter = export(run, tmp_path / "adapter")
    assert max(len(tensor) for tensor in tensors_in(adapter).values()) < 259
    before.resize_token_embeddings(261, mean_resizing=False)
    assert difference(model, with_adapter(before, adapter), WITH_ADDED) < 1e-4
    assert difference(model, load_model(adapter), WITH_ADDED) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "overrides"), [(True, {"model.quantize": "nf4"}), (False, {"parallel.offload_embedding": True})]
)
def test_a_resume_is_exact_and_the_rank_count_changes_nothing(tmp_path, tied, overrides):
    source = write_tiny_model(tmp_path / "source", tie_word_embeddings=tied)
    calm, cut, wide = (tiny_config(tmp_path / x, source, ADDED | overrides) for x in ("calm", "cut", "wide"))
    train(calm, train_data=RECORDS)
    train(cut, stop_at=2, train_data=RECORDS)
    train(cut, train_data=RECORDS)
    assert_same_run(tmp_path / "calm", tmp_path / "cut")
    train(wide, ranks=3, train_data=RECORDS)  # more ranks than rows
    assert logged(tmp_path / "wide") == pytest.approx(logged(tmp_path / "calm"), rel=1e-5)


@pytest.mark.slow
def test_pefts_own_trainable_tokens_load(tmp_path):
    source = write_tiny_model(tmp_path / "source")
    both = {"embed_tokens": [END, 5], "lm_head": [END, 5]}
    theirs = write_adapter(tmp_path / "both", source, trainable_token_indices=both)
    assert difference(load_model(tmp_path / "both"), theirs, torch.tensor([5, END, 7])) < 1e-4
    write_adapter(tmp_path / "one", source, trainable_token_indices=[END])
    with pytest.raises(ModelError, match="only one of the embedding and the head"):
        load_model(tmp_path / "one")
