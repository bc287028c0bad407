"""Exported folders as other tools read them.

TORCHFT_TEST_TRANSFORMERS_4 names a folder into which `pip install --target` has put transformers 4.57.
"""

import json
import logging
import os
import shutil
import subprocess
import sys

import gguf
import pytest
import torch

from tests.support import use_export
from tests.support.data import open_tokenizer, stock_template
from tests.support.exports import (
    ANSWER,
    QUESTION,
    edit_json,
    folder_from,
    run_with_own_end_of_turn,
    tiny_llama2,
    with_tokenizer,
)
from tests.support.runs import tiny_config, train
from torchft.pretrained.export import export
from torchft.pretrained.saved_model import load_model, open_saved

ASKED = [{"role": "user", "content": QUESTION}]


def read_json(file):
    return json.loads(file.read_text())


@pytest.fixture(scope="module")
def exports(public_data, smollm2, tmp_path_factory):
    """Each export by name, with the run or source that it was made from."""
    work = tmp_path_factory.mktemp("exports")
    llama2 = tiny_llama2(work / "llama2", public_data, add_bos_token=True, add_eos_token=False, legacy=False)
    (llama2 / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    (llama2 / "added_tokens.json").write_text("{}")
    lora = {"adapter.rank": 8, "adapter.also_train": ["embed_tokens", "lm_head"]}
    run = run_with_own_end_of_turn(work / "own", llama2, lora)
    # transformers gives its advice for over 100,000 tokens, and in version 5 for Mistral alone.
    files = [public_data / "tokenizers/llama3/tokenizer.model"]
    large = with_tokenizer(work / "large", files, 128_256, model_type="mistral", tie_word_embeddings=True)
    edit_json(large / "config.json", transformers_version="4.43.0")
    smol = with_tokenizer(work / "smol", smollm2.glob("*token*.json"), 49_152)
    made = {"adapter": run, "merged": run, "large": large, "smol": smol}
    return {
        name: (export(path, work / f"{name}-export", merge=name != "adapter"), path)
        for name, path in made.items()
    }


def greedy(model, ids, count, stops):
    for _ in range(count):
        ids = [*ids, int(model.logits(torch.tensor(ids))[-1].argmax())]
        if ids[-1] in stops:
            break
    return ids


@pytest.mark.slow
@pytest.mark.parametrize("version", [4, 5])
def test_exports_load_and_generate_in_transformers(request, version):
    older = version == 4 and folder_from("TORCHFT_TEST_TRANSFORMERS_4")
    exports = request.getfixturevalue("exports")
    folders = [folder for folder, _ in exports.values()]
    if older:
        command = [sys.executable, "-P", use_export.__file__, QUESTION, *folders]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(older)})
        used, results = json.loads(output)
        assert used.startswith("4.57.")
    else:
        results = [use_export.use(folder, QUESTION) for folder in folders]

    for (name, (_, origin)), facts in zip(exports.items(), results, strict=True):
        spec, model = open_saved(origin).spec, load_model(origin, device="cpu")
        ids = spec.tokenizer.start_ids + spec.tokenizer.encode(use_export.TEXT)
        assert (facts["ids"], facts["warnings"]) == (greedy(model, ids, 4, spec.stop_ids), []), name
        if spec.tokenizer.templates:
            assert facts["chat"] == greedy(model, spec.chat.encode_prompt(ASKED)[0], 8, spec.stop_ids), name
        if name in ("adapter", "merged"):
            assert spec.tokenizer.decode(facts["chat"]).endswith(f"</s>assistant: {ANSWER}<done>")
            assert (facts["eos"], facts["padding"]) == ("<done>", "left")


@pytest.mark.slow
def test_llama_cpps_converter_finds_sentencepiece_and_the_users_stop_token(exports, public_data):
    folder, _ = exports["merged"]
    original = public_data / "tokenizers/llama2/tokenizer.model"
    assert (folder / "tokenizer.model").read_bytes() == original.read_bytes()
    assert gguf.SpecialVocab(folder).special_token_ids["eos"] == 32_000
    added = read_json(folder / "tokenizer_config.json")["added_tokens_decoder"]["32000"]
    assert (added["content"], added["special"]) == ("<done>", True)
    assert read_json(folder / "added_tokens.json") == {"<done>": 32_000}
    assert read_json(folder / "special_tokens_map.json")["eos_token"] == "<done>"
    assert read_json(folder / "generation_config.json")["eos_token_id"] == [32_000, 2]
    # The converter would take Llama 3's ranks for SentencePiece's model.
    assert not (exports["large"][0] / "tokenizer.model").exists()


def test_files_and_settings_that_training_left_alone_are_kept(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    kept = {"truncation_side": "left", "clean_up_tokenization_spaces": True, "eos_token": "<|endoftext|>"}
    local = {"auto_map": {"AutoTokenizer": ["theirs.Own", None]}, "tokenizer_file": "/home/a/tokenizer.json"}
    edit_json(source / "tokenizer_config.json", **kept, **local, extra_special_tokens=["<|im_start|>"])
    shutil.copy(stock_template("qwen2_5"), source / "chat_template.jinja")
    (tmp_path / "blob").write_text("#version: 0.2\n")
    (source / "merges.txt").symlink_to(tmp_path / "blob")  # as in the hub's cache
    folder = export(source, tmp_path / "out")
    settings = read_json(folder / "tokenizer_config.json")
    assert settings.items() >= kept.items() and not settings.keys() & local.keys()
    assert (
        settings["additional_special_tokens"] == ["<|im_start|>"] and "extra_special_tokens" not in settings
    )
    for name in ("merges.txt", "chat_template.jinja"):
        assert (folder / name).read_bytes() == (source / name).read_bytes() and not (
            folder / name
        ).is_symlink()
    assert open_tokenizer(folder).fingerprint == open_tokenizer(source).fingerprint


def test_template_arguments_become_the_templates_defaults(tiny_model, tmp_path):
    from transformers import AutoTokenizer

    overrides = {
        "model.chat_template": str(stock_template("qwen3")),
        "model.template_args": {"enable_thinking": False},
    }
    tokenizer = AutoTokenizer.from_pretrained(export(tiny_model, tmp_path / "out", overrides=overrides))
    options = {"add_generation_prompt": True, "tokenize": False}
    thinking = tokenizer.apply_chat_template(ASKED, enable_thinking=True, **options)
    assert thinking == f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.apply_chat_template(ASKED, **options) == thinking + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize("extra", [{}, {"adapter.also_train": ["norm"]}, {"model.add_tokens": ["<a>"]}])
def test_an_adapter_that_servers_refuse_says_to_merge(tiny_model, tmp_path, caplog, extra):
    caplog.set_level(logging.INFO, "torchft")
    train(tiny_config(tmp_path / "run", tiny_model, {"adapter.rank": 4, "train.steps": 0} | extra))
    for merge in True, False:
        card = (export(tmp_path / "run", tmp_path / str(merge), merge=merge) / "README.md").read_text()
        assert ("`--merge`" in card) == ("`--merge`" in caplog.text) == (bool(extra) and not merge)
