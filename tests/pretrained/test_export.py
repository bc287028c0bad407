import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.support.checkpoints import flip_byte
from tests.support.models import write_tiny_model
from tests.support.reference import (
    FAMILIES,
    TOKENS,
    assert_same_bits,
    difference,
    no_warnings,
    reference_model,
    tensors_in,
    with_adapter,
)
from tests.support.runs import logged, saved_tensors, tiny_config, train
from torchft import Config, Trainer
from torchft.cli.main import main
from torchft.config.objectives import NEEDS_BY_LOSS, SamplingNeeds
from torchft.errors import CheckpointError, ModelError, UserError
from torchft.model.args import HEAD
from torchft.precision import DTYPES
from torchft.pretrained.export import export
from torchft.pretrained.model_card import model_card
from torchft.pretrained.saved_model import load_model, open_saved

SHORT = {"train.steps": 2, "train.global_batch_size": 2, "optimizer.lr": 2e-2, "precision.policy": "fp32"}
LORA = {"adapter.rank": 4, "adapter.alpha": 6.0}


def run_on(source, folder, overrides=None, ranks=1):
    train(tiny_config(folder, source, SHORT | (overrides or {})), ranks)
    return folder


def ours(path):
    return load_model(path, device="cpu")


def read_json(file):
    return json.loads(file.read_text())


@pytest.fixture(scope="module")
def lora_run(tiny_model, tmp_path_factory):
    return run_on(
        tiny_model,
        tmp_path_factory.mktemp("lora"),
        LORA | {"data.eval_fraction": 0.02, "parallel.recompute": "full"},
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_goes_in_and_comes_out(tmp_path, family):
    source = write_tiny_model(tmp_path / "source", **FAMILIES[family])
    assert difference(ours(source), reference_model(source)) < 1e-4
    run = run_on(source, tmp_path / "run")
    exported = reference_model(export(run, tmp_path / "export"))
    assert type(exported) is type(reference_model(source))
    assert difference(ours(run), exported) < 1e-4 < 0.01 < difference(ours(run), ours(source))


def test_peft_and_the_merge_give_our_logits(lora_run, tiny_model, tmp_path):
    model, adapter = ours(lora_run), export(lora_run, tmp_path / "adapter")
    assert difference(model, reference_model(tiny_model)) > 0.01
    assert difference(model, with_adapter(reference_model(tiny_model), adapter)) < 1e-4
    assert difference(model, reference_model(export(lora_run, tmp_path / "merged", merge=True))) < 1e-4
    assert_same_bits(
        tensors_in(export(adapter, tmp_path / "again", merge=True)), tensors_in(tmp_path / "merged")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "also_train", "added"),
    [
        ("llama", ["embed_tokens", "lm_head", "norm"], []),
        ("llama", ["lm_head"], ["<a>", "<b>"]),
        ("llama 3.2", ["lm_head"], []),
        ("llama 3.2", [], ["<a>"]),
        ("qwen2.5", ["embed_tokens"], []),
        ("qwen3", ["embed_tokens", "norm"], ["<a>"]),
    ],
)
def test_also_train_and_added_tokens_travel(tmp_path, family, also_train, added):
    source = write_tiny_model(tmp_path / "source", **FAMILIES[family])
    run = run_on(
        source, tmp_path / "run", LORA | {"adapter.also_train": also_train, "model.add_tokens": added}
    )
    model, tokens = ours(run), torch.cat([TOKENS, torch.arange(256, 259 + len(added))])
    adapter, merged = export(run, tmp_path / "adapter"), export(run, tmp_path / "merged", merge=True)
    for folder in (adapter, merged):
        # The card's own instructions are what a user will follow.
        usage = (folder / "README.md").read_text().partition("```python")[2].partition("```")[0]
        scope = {"folder": folder}
        exec(usage.partition("\n\n")[0])
        with no_warnings():
            exec(usage, scope)
        assert difference(model, scope["model"], tokens) < 1e-4
        assert scope["tokenizer"].convert_tokens_to_ids(added) == list(range(259, 259 + len(added)))
        assert difference(model, ours(folder), tokens) < 1e-4
    assert (HEAD not in tensors_in(merged)) == model.args.tie_embeddings


def test_a_qlora_merge_is_the_model_that_was_trained(tiny_model, tmp_path):
    run = run_on(
        tiny_model, tmp_path / "run", LORA | {"model.quantize": "nf4", "adapter.targets": ["v_proj"]}
    )
    assert difference(ours(run), reference_model(export(run, tmp_path / "merged", merge=True))) < 1e-4
    adapter = export(run, tmp_path / "adapter")
    assert difference(ours(adapter), ours(run)) == 0
    unquantized = {"model.quantize": None}
    on_original = reference_model(export(adapter, tmp_path / "original", merge=True, overrides=unquantized))
    assert difference(on_original, with_adapter(reference_model(tiny_model), adapter)) < 1e-4
    assert difference(on_original, ours(run)) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_import_then_export_returns_every_bit(tmp_path, dtype):
    source = write_tiny_model(tmp_path / "source", DTYPES[dtype])
    tensors = tensors_in(source)
    tensors["model.layers.0.mlp.up_proj.weight"][0, :2] = torch.tensor([-0.0, 6e-8])
    save_file(tensors, source / "model.safetensors")
    for policy in ("fp32", "bf16-mixed", "fp16-mixed", "bf16-pure"):
        overrides = {"train.steps": 0, "precision.policy": policy}
        full = run_on(source, tmp_path / policy, overrides | {"export.final": True}) / "export"
        if policy == "bf16-pure" and dtype != "bf16":
            assert_same_bits(tensors_in(full), {k: v.bfloat16().to(v.dtype) for k, v in tensors.items()})
        else:
            assert_same_bits(tensors_in(full), tensors)
        lora = run_on(source, tmp_path / f"lora-{policy}", overrides | LORA)
        assert_same_bits(tensors_in(export(lora, lora / "merged", merge=True)), tensors)
    config = read_json(full / "config.json")
    assert getattr(torch, config["dtype"]) == getattr(torch, config["torch_dtype"]) == DTYPES[dtype]


@pytest.mark.slow
def test_uneven_shards_and_mixed_dtypes_come_back(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    tensors = {name: t.bfloat16() if t.ndim == 2 else t for name, t in tensors_in(source).items()}
    save_file(tensors, source / "model.safetensors")
    run = run_on(source, tmp_path / "run", {"train.steps": 0}, ranks=3)
    (source / "model.safetensors").unlink()  # a full run needs no base weights
    assert_same_bits(tensors_in(export(run, tmp_path / "export")), tensors)


def test_the_command_casts_and_picks_the_best(tiny_model, tmp_path, capsys):
    worsening = {
        "optimizer.lr": 0.5,
        "data.eval_fraction": 0.02,
        "eval.every_steps": 1,
        "checkpoint.every_steps": 1,
    }
    run = run_on(tiny_model, tmp_path / "run", worsening | {"schedule.kind": "constant"})
    assert logged(run, "eval_loss")[1] < logged(run, "eval_loss")[2]
    assert main(["export", str(run), "--to", str(tmp_path / "out"), "--best", "--dtype", "bf16"]) == 0
    best = saved_tensors(run / "checkpoints" / "step-000001")
    expected = {name: tensor.bfloat16() for (part, name), tensor in best.items() if part == "model"}
    assert_same_bits(tensors_in(tmp_path / "out"), expected)
    assert "narrowed from fp32 to bf16" in capsys.readouterr().err


def test_a_cast_that_overflows_leaves_nothing(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    save_file(tensors_in(source) | {HEAD: torch.full((259, 64), 1e5)}, source / "model.safetensors")
    with pytest.raises(ModelError, match="overflows fp16"):
        export(source, tmp_path / "out", dtype="fp16")
    assert list(tmp_path.iterdir()) == [source]


def test_the_export_stops_at_the_end_of_a_turn(tmp_path):
    source = write_tiny_model(tmp_path / "source", eos_token_id=256)
    sampling = {"eos_token_id": 256, "do_sample": True, "temperature": 0.6}
    (source / "generation_config.json").write_text(json.dumps(sampling))
    generation = reference_model(export(source, tmp_path / "out")).generation_config
    assert (generation.eos_token_id, generation.temperature) == ([258, 256], 0.6)


def test_the_card_has_base_settings_and_losses_and_no_folders(lora_run, tiny_model, tmp_path):
    card = (export(lora_run, tmp_path / "out") / "README.md").read_text()
    loss, eval_loss = logged(lora_run)[-1], logged(lora_run, "eval_loss")[-1]
    facts = [f'base = "{tiny_model.name}"', f"loss = {round(loss, 4)}", f"eval_loss = {round(eval_loss, 4)}"]
    assert {*facts, "rank = 4", 'train = "(not shown)"'} <= set(card.splitlines())
    assert str(tiny_model.parent) not in card


def test_the_card_of_an_objective_that_samples_may_give_a_loss(lora_run, monkeypatch):
    samples = replace(NEEDS_BY_LOSS["sft"], sampling=SamplingNeeds("eval", per_prompt=1, max_tokens=4))
    monkeypatch.setitem(NEEDS_BY_LOSS, "sft", samples)
    card = model_card(open_saved(lora_run), as_adapter=True)
    assert f"eval_loss = {round(logged(lora_run, 'eval_loss')[-1], 4)}" in card.splitlines()


def test_a_base_may_move_and_may_not_change(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    run = run_on(source, tmp_path / "run", LORA | {"train.steps": 0})
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(ModelError, match=r"--model\.source"):
        export(run, tmp_path / "out")
    export(run, tmp_path / "out", merge=True, overrides={"model.source": str(moved)})
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tiny_model))

    (moved / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    others = {
        "the weights": write_tiny_model(tmp_path / "weights", seed=1),
        "the config": write_tiny_model(tmp_path / "config", rope_theta=5e5),
        "the tokenizer": moved,
    }
    for subject, other in others.items():
        with pytest.raises(ModelError, match=f"{subject} .* not what .* was trained with"):
            export(run, tmp_path / "refused", overrides={"model.source": str(other)})


def test_mistakes_are_refused(lora_run, tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"adapter\.alpha cannot be changed"):
        export(lora_run, tmp_path / "out", overrides={"adapter.alpha": 1.0})
    with pytest.raises(UserError, match="not a run"):
        export(tiny_model, tmp_path / "out", best=True)
    converted = export(tiny_model, tmp_path / "converted")
    with pytest.raises(UserError, match="this export is made from"):
        export(converted, converted, replace=True)


def test_only_the_files_that_are_read_are_verified(lora_run, tmp_path, capsys):
    run = shutil.copytree(lora_run, tmp_path / "run")
    weights, optimizer = sorted(run.glob("checkpoints/step-000002/*.distcp"))
    flip_byte(optimizer)
    assert (export(run, tmp_path / "whole") / "adapter_model.safetensors").exists()
    assert main(["generate", str(run), "--prompt", "Hi", "--max-tokens", "1"]) == 0
    fresh = {"run.dir": tmp_path / "new", "checkpoint.init_from": run}
    Trainer(Config.from_toml(run / "config.toml", fresh)).close()
    for file in weights, weights.with_name("tensors.json"):
        flip_byte(file)
        with pytest.raises(CheckpointError, match=f"is damaged: {file.name}"):
            export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_adapter_for_smollm2_loads_in_peft(smollm2, tmp_path):
    from transformers import AutoTokenizer

    run = run_on(
        smollm2,
        tmp_path / "run",
        LORA | {"train.steps": 1, "train.global_batch_size": 1, "optimizer.lr": 2e-3},
    )
    adapter, model, base = export(run, tmp_path / "adapter"), ours(run), reference_model(smollm2)
    assert difference(model, base) > 0.01
    assert difference(model, with_adapter(base, adapter)) < 1e-4
    chat = [{"role": "user", "content": "Hello"}]
    ids = [
        AutoTokenizer.from_pretrained(f).apply_chat_template(chat)["input_ids"] for f in (adapter, smollm2)
    ]
    assert ids[0] == ids[1]
