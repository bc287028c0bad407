"""GGUF exports, as the gguf package and transformers read them."""

import json
import shutil
import sys

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import save_file

from tests.support.data import open_tokenizer
from tests.support.exports import edit_json, tiny_llama2
from tests.support.models import write_tiny_model
from tests.support.reference import FAMILIES, LLAMA3_ROPE, difference, reference_model, tensors_in
from tests.support.runs import tiny_config, train
from torchft.cli.main import main
from torchft.errors import DataError, ModelError, StorageError, UserError
from torchft.formats import weights
from torchft.formats.gguf import GgufModel
from torchft.formats.source import open_source
from torchft.model.args import HEAD
from torchft.pretrained.export import export
from torchft.pretrained.saved_model import load_model
from torchft.tokenizer.chat_template import ChatTemplate
from torchft.tokenizer.vocabularies import LLAMA3_WORDS


@pytest.fixture
def source(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "source")


def to_gguf(source, **options):
    return export(source, source.parent / "out" / "model.gguf", format="gguf", **options)


def fields(file):
    read = gguf.GGUFReader(file).fields
    return {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in read.items()}


def tensors(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def in_transformers(file):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_reads_each_family_back(tmp_path, monkeypatch, family):
    monkeypatch.setattr(weights, "_PIECE_ELEMENTS", 2500)  # several pieces a tensor, of no whole heads
    changes = {key: value for key, value in FAMILIES[family].items() if key != "rope_scaling"}
    if family == "qwen3":
        changes["head_dim"] = 128  # transformers does not read this one from the file
    source = write_tiny_model(tmp_path / "source", torch.float16, **changes)
    file = to_gguf(source)
    assert difference(in_transformers(file), reference_model(source)) < 1e-5
    assert ("output.weight" in tensors(file)) != changes.get("tie_word_embeddings", False)


def test_rope_factors_give_transformers_frequencies(source):
    plain = reference_model(source).model.rotary_emb.inv_freq
    edit_json(source / "config.json", rope_parameters=LLAMA3_ROPE | {"rope_theta": 1e4})
    factors = tensors(to_gguf(source))["rope_freqs.weight"].data
    assert len(set(factors)) > 2
    np.testing.assert_allclose(
        plain.numpy() / factors, reference_model(source).model.rotary_emb.inv_freq, 1e-5
    )


@pytest.mark.slow
def test_an_adapter_is_merged_with_its_tokens(source, tmp_path):
    settings = {"adapter.rank": 4, "optimizer.lr": 2e-2, "train.steps": 2, "model.add_tokens": ["<a>"]}
    train(tiny_config(tmp_path / "run", source, settings | {"train.global_batch_size": 2}))
    file, model = to_gguf(tmp_path / "run"), load_model(tmp_path / "run", device="cpu")
    base = reference_model(source)
    base.resize_token_embeddings(260)
    assert difference(in_transformers(file), model) < 0.01 < 0.1 < difference(base, model)
    written = fields(file)
    assert written["tokens"][258:] == ["<|im_end|>", "<a>"]
    assert written["token_type"][258:] == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]


def test_bf16_keeps_every_bit(tmp_path):
    source = write_tiny_model(tmp_path / "source", torch.bfloat16)
    head = tensors(to_gguf(source, dtype="bf16"))["output.weight"]
    assert np.array_equal(gguf.dequantize(head.data, head.tensor_type), tensors_in(source)[HEAD].float())


def test_q8_0_leaves_rows_of_another_length_in_fp16(tmp_path, capsys):
    source, file = write_tiny_model(tmp_path / "source", intermediate_size=100), tmp_path / "q.gguf"
    assert main(["export", str(source), "--to", str(file), "--format", "gguf", "--dtype", "q8_0"]) == 0
    output, written = capsys.readouterr(), tensors(file)
    assert "2 tensors are fp16" in output.err and f"-f {tmp_path / 'q.Modelfile'}" in output.out
    kinds = [written[f"blk.1.ffn_{part}.weight"].tensor_type.name for part in ("up", "down", "norm")]
    assert kinds == ["Q8_0", "F16", "F32"]
    head, original = written["output.weight"], tensors_in(source)[HEAD].numpy()
    assert abs(gguf.dequantize(head.data, head.tensor_type) - original).max() < abs(original).max() / 200


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [("fp16", -1e5, "overflows F16"), ("q8_0", 1e7, "overflows Q8_0"), ("bf16", torch.nan, "holds nan")],
)
def test_a_value_that_does_not_fit_leaves_the_old_file(source, dtype, value, message):
    file = to_gguf(source)
    before = {each: each.read_bytes() for each in file.parent.iterdir()}
    save_file(tensors_in(source) | {HEAD: torch.full((259, 64), value)}, source / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        to_gguf(source, dtype=dtype, replace=True)
    assert {each: each.read_bytes() for each in file.parent.iterdir()} == before


@pytest.mark.parametrize("name", ["model.gguf", "model.Modelfile"])
def test_an_existing_file_is_replaced_only_on_request(source, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_bytes(b"mine")
    with pytest.raises(UserError, match=f"{name} exists.*--replace"):
        to_gguf(source)
    assert [file.read_bytes() for file in (tmp_path / "out").iterdir()] == [b"mine"]
    to_gguf(source, replace=True)
    to_gguf(source, replace=True, dtype="bf16")  # its own files leave no copy
    starts = {file.name: file.read_bytes()[:4] for file in (tmp_path / "out").iterdir()}
    assert starts == {"model.Modelfile": b"FROM", "model.gguf": b"GGUF", f"{name}.bak": b"mine"}


def test_an_edited_modelfile_is_kept(source, tmp_path):
    with to_gguf(source).with_suffix(".Modelfile").open("a") as text:
        text.write("PARAMETER seed 7\n")
    to_gguf(source, replace=True)
    (backup,) = tmp_path.glob("out/*.bak")
    assert backup.read_text().endswith("seed 7\n")


def test_the_ending_of_the_name_says_what_is_written(source, tmp_path, capsys):
    assert main(["export", str(source), "--to", str(tmp_path / "a.gguf")]) == 0
    assert (tmp_path / "a.gguf").read_bytes()[:4] == b"GGUF" and "ollama create" in capsys.readouterr().out
    for name, format in ("b.gguf", "hf"), ("b.GGUF", None), ("b.safetensors", None), ("b.tar.gz", None):
        with pytest.raises(UserError, match=r"in \.gguf"):
            export(source, tmp_path / name, format=format)
    assert not list(tmp_path.glob("b.*")) and export(source, tmp_path / "llama-3.1").is_dir()


def test_the_template_gives_the_runs_system_prompt_to_a_chat_without_one(source):
    system, ask = "It's \\ \"%} é\r\n", {"role": "user", "content": "Hi"}
    served = fields(to_gguf(source, overrides={"data.system": system.replace("}", "}}")}))
    render = ChatTemplate(served["tokenizer.chat_template"], {}, None).render
    trained = ChatTemplate(open_tokenizer(source).templates["default"], {}, None).render
    assert render([ask], prompt=True) == trained([{"role": "system", "content": system}, ask], prompt=True)
    own = [{"role": "system", "content": "Mine"}, ask]
    assert render(own, prompt=True) == trained(own, prompt=True)


def test_mistakes_are_refused(source, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"ends in \.gguf"):
        export(source, source / "model.safetensors", format="gguf", replace=True)
    with pytest.raises(UserError, match="choose fp32, bf16, fp16, q8_0"):
        to_gguf(source, dtype="q4_0")
    with pytest.raises(UserError, match="'q8_0' for the format hf"):
        export(source, tmp_path / "folder", dtype="q8_0")
    with pytest.raises(UserError, match="unknown format 'onnx'"):
        export(source, tmp_path / "folder", format="onnx")
    with pytest.raises(StorageError, match="cannot write"):
        export(source, source / "config.json" / "model.gguf", format="gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match=r"pip install 'torchft-trainer\[gguf\]'"):
        to_gguf(source)


def test_what_llama_cpp_would_compute_differently_is_refused(source):
    edit_json(source / "config.json", rope_parameters=LLAMA3_ROPE)
    args = open_source(str(source)).args
    with pytest.raises(ModelError, match="model_type 'phi3' cannot be written"):
        GgufModel("phi3", args)
    with pytest.raises(ModelError, match="qwen2 model with llama3 RoPE"):
        GgufModel("qwen2", args)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        *((name, f"model_type '{name}'") for name in ("gemma3_text", "phi3", "olmo3", "ministral3")),
        ("smollm3", "no_rope_layers"),
        ("qwen3_moe", "dense layers"),
    ],
)
def test_families_and_options_that_are_not_written_are_refused_by_name(family, tmp_path, name, named):
    with pytest.raises(ModelError, match=named):
        export(family(name), tmp_path / "model.gguf", format="gguf")


def test_experts_are_written_in_three_dimensions(family, tmp_path):
    written = tensors(export(family("mixtral"), tmp_path / "model.gguf", format="gguf"))
    source = tensors_in(family("mixtral"))
    for ours, theirs in ("gate", "w1"), ("up", "w3"), ("down", "w2"):
        parts = [source[f"model.layers.1.block_sparse_moe.experts.{i}.{theirs}.weight"] for i in range(4)]
        assert (written[f"blk.1.ffn_{ours}_exps.weight"].data == torch.stack(parts).half().numpy()).all()


def test_the_context_ends_at_the_window_and_spare_rows_get_tokens(tmp_path):
    written = fields(to_gguf(write_tiny_model(tmp_path / "source", vocab_size=262, **FAMILIES["mistral"])))
    assert written["llama.context_length"] == 1024
    assert len(set(written["tokens"])) == 262 and written["token_type"][259:] == [gguf.TokenType.UNUSED] * 3


def test_stop_tokens_come_first_and_the_template_keeps_its_eos(source, caplog):
    import jinja2

    template = "{% for m in messages %}{{ eos_token }}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    template += "{{ eos_token + 'assistant:' if add_generation_prompt }}"
    (source / "chat_template.jinja").write_text(template)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, 32]}))
    written = fields(to_gguf(source))
    assert [written[f"{name}_token_id"] for name in ("eos", "eot", "eom")] == [256, 258, 257]
    assert "may not stop at A" in caplog.text
    rendering = jinja2.Template(written["tokenizer.chat_template"], trim_blocks=True)
    assert rendering.render(eos_token="<|endoftext|>", add_generation_prompt=True) == "<|im_end|>assistant:"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True), '"add_prefix_space": true'),
        (lambda spec: spec["model"].update(ignore_merges=True), "ignore_merges = True"),
        (lambda spec: spec["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (lambda spec: spec["model"].update(type="WordLevel", unk_token="!"), "WordLevel"),
        (lambda spec: spec["added_tokens"][1].update(rstrip=True), r"rstrip of the token '<\|im_start\|>'"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(source, tmp_path, change, message):
    spec = json.loads((source / "tokenizer.json").read_text())
    change(spec)
    edit_json(source / "tokenizer.json", **spec)
    with pytest.raises(DataError, match=f"tokenizer.json cannot be written as GGUF.*{message}"):
        to_gguf(source)
    assert list(tmp_path.glob("out/*")) == []


@pytest.mark.slow
def test_sentencepiece_has_its_pieces_types_and_order_of_scores(public_data, tmp_path):
    source = tiny_llama2(tmp_path / "source", public_data)
    written, ids = fields(to_gguf(source)), list(range(32_000))
    reference = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    assert written["tokens"] == reference.id_to_piece(ids)
    kinds = {"UNKNOWN": reference.is_unknown, "CONTROL": reference.is_control, "BYTE": reference.is_byte}
    expected = [next((kind for kind, has in kinds.items() if has(id_)), "NORMAL") for id_ in ids]
    assert [gguf.TokenType(kind).name for kind in written["token_type"]] == expected
    merged = [id_ for id_ in ids[259:] if len(written["tokens"][id_]) > 1]
    merged.sort(key=written["scores"].__getitem__)
    assert reference.get_score(merged) == sorted(reference.get_score(merged))
    assert (written["add_bos_token"], written["add_space_prefix"], written["eos_token_id"]) == (True, True, 2)

    spec = json.loads(open_tokenizer(source).backend.to_str())
    spec["model"]["merges"].remove(["▁", "t"])
    (source / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(DataError, match=r"leave out the merge \('▁', 't'\)"):
        to_gguf(source, replace=True)


def test_qwens_own_tokenizer_class_is_recognised(source):
    from transformers import Qwen2Tokenizer

    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(source)
    assert fields(to_gguf(source))["pre"] == "qwen2"


def test_a_split_that_keeps_only_its_matches_is_recognised(source):
    split = {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Removed", "invert": True}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    edit_json(
        source / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [split, to_bytes]}
    )
    assert fields(to_gguf(source))["pre"] == "dbrx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bos", "legacy", "expected"),
    [
        ("<s>", True, (True, True, False)),
        ("<s>", False, (True, False, False)),
        ("", False, (False, False, True)),
    ],
)
def test_a_chats_ids_decide_what_llama_cpp_adds(public_data, tmp_path, bos, legacy, expected):
    template = bos + "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    written = fields(to_gguf(tiny_llama2(tmp_path / "a", public_data, chat_template=template, legacy=legacy)))
    writes_space = written["tokenizer.chat_template"].startswith("{{ ' ' }}")
    assert (written["add_bos_token"], written["add_space_prefix"], writes_space) == expected
