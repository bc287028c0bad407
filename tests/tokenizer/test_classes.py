"""The ids are AutoTokenizer's for every model type, and an older run keeps those that it was trained on."""

import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.checkpoint.test_fixtures import FOLDER, expected, moved_config
from tests.support.data import BYTE_TOKENIZER, chat, open_tokenizer, sequences, tokenize
from tests.support.runs import edit_manifest, logged, train
from torchft import ConfigError, export, generate
from torchft.formats.families import FAMILIES, MULTIMODAL
from torchft.formats.hub import locate
from torchft.tokenizer.text_encoder import TextEncoder

TEXT = "It's 20231 and 4096.\n\n  Be brief: cafe\u0301, HTTPServer.<|end|>Then  stop.\n"
OLD_RUN = "olmo2-split-as-gpt2"


def trained_backend(is_byte_level):
    """A tokenizer that splits words as no class does, and whose merges would also cross its words."""
    backend = Tokenizer(models.BPE(byte_fallback=not is_byte_level))
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    if is_byte_level:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = to_bytes, decoders.ByteLevel()
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet,
        special_tokens=["<|end|>", "<unk>"],
        max_token_length=4,
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    if is_byte_level:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(".."), "isolated"), to_bytes]
        )
    return backend


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_byte_level", "classes"),
    [
        (True, ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "PreTrainedTokenizerFast", None]),
        (False, ["LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer"]),
    ],
)
def test_each_model_type_gets_auto_tokenizers_ids_with_each_class(tmp_path, is_byte_level, classes):
    from transformers import AutoTokenizer

    trained_backend(is_byte_level).save(str(tmp_path / "tokenizer.json"))
    found = set()
    for model_type in [*FAMILIES, *MULTIMODAL]:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        for name in classes:
            (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
            reference = AutoTokenizer.from_pretrained(tmp_path)
            if type(reference).__name__.startswith("Gemma" if is_byte_level else "Qwen"):
                continue  # a class for the other kind of vocabulary garbles the text
            ids = TextEncoder(open_tokenizer(tmp_path)).encode(TEXT)[0].tolist()
            assert ids == reference.encode(TEXT, add_special_tokens=False), (model_type, name)
            found.add(tuple(ids))
    assert len(found) >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["allenai/OLMo-2-0425-1B-Instruct", "ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"],
)
def test_real_tokenizers_give_auto_tokenizers_ids(name, tmp_path):
    from transformers import AutoTokenizer

    folder = locate(name).folder  # with no weights
    ours, reference = open_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    texts = [TEXT, "def f(x):\n\n        return x\t# 你好 🦙\r\n", "I'LL pay $1,234,567.89!\n\n\n- one"]
    records = [chat(text, text.strip()) for text in texts]
    wanted = [reference.apply_chat_template(record["messages"])["input_ids"] for record in records]
    assert [each.tokens.tolist() for each in sequences(tokenize(records, ours))] == wanted
    ours.save(tmp_path)
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids == reference.encode(TEXT)


def test_the_map_of_special_tokens_wins_over_a_config_of_the_old_form(tmp_path):
    shutil.copy(BYTE_TOKENIZER / "tokenizer.json", tmp_path)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    for listed, eos in ({}, "<|im_end|>"), ({"added_tokens_decoder": {}}, "<|im_start|>"):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_start|>"} | listed))
        assert open_tokenizer(tmp_path).named_tokens["eos_token"] == eos


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_read_and_the_trained_one_is_saved(tmp_path, file):
    shutil.copy(BYTE_TOKENIZER / "tokenizer.json", tmp_path)
    (tmp_path / file).write_text(json.dumps({"chat_template": "theirs"}))
    assert open_tokenizer(tmp_path).templates == {"default": "theirs"}
    assert open_tokenizer(tmp_path, tokenizer_version=1).templates == {}
    (tmp_path / "mine.jinja").write_text("mine")
    open_tokenizer(tmp_path, tmp_path / "mine.jinja").save(saved := tmp_path / "saved")
    assert (saved / "chat_template.jinja").read_text() == "mine"
    if file == "chat_template.json":
        assert json.loads((saved / file).read_text()) == {"chat_template": "mine"}


@pytest.mark.slow
def test_a_run_of_the_last_release_keeps_the_tokenizer_that_it_was_trained_with(tmp_path, caplog):
    from transformers import AutoTokenizer

    run = shutil.copytree(FOLDER / OLD_RUN, tmp_path / "run")
    config, source = moved_config(OLD_RUN, {"run.dir": run}), str(FOLDER / "olmo2")
    edit_manifest(run, lambda manifest: manifest.metadata["config"]["model"].update(source=source))
    assert len(open_tokenizer(source).encode("12")) == 2
    assert len(generate(run, ["6 + 6?"], max_tokens=2)) == 1
    with pytest.raises(ConfigError, match=r"model\.tokenizer_version: was 1, is now 2"):
        train(config.replace({"model.tokenizer_version": 2}))

    # The second resume starts from a checkpoint that this version has written.
    for stop_at in 4, None:
        export(run, out := tmp_path / f"export-{stop_at}", merge=True)
        assert len(AutoTokenizer.from_pretrained(out).encode("12")) == 1
        caplog.clear()
        train(config, stop_at=stop_at)
        assert "splits words differently from transformers" in caplog.text
    assert logged(run) == pytest.approx(expected(OLD_RUN)["losses"], rel=1e-5)


def test_nothing_is_said_of_an_older_run_whose_tokenizer_reads_the_same(caplog):
    assert open_tokenizer(tokenizer_version=1).fingerprint == open_tokenizer().fingerprint
    assert not caplog.text
