import base64
import io
import json
import shutil

import pytest
import sentencepiece
from hypothesis import assume, example, given
from hypothesis import strategies as st

from tests.support.data import BYTE_TOKENIZER, chat, open_tokenizer, sequences, tokenize
from torchft.errors import DataError
from torchft.tokenizer.text_encoder import TextEncoder
from torchft.tokenizer.vocabularies import LLAMA3_WORDS

SAMPLES = [
    "Hello, world! It's 2024,  and   12345 isn't 3.14.",
    "def f(x):\n\n        return x\t# naïve café\r\n",
    "你好，世界 🦙🦙 Привет ａｂｃ",  # noqa: RUF001
    "a" + " " * 37 + "b\n\n1. one  2",
]
PARTS = [
    " ",
    "  ",
    "\n",
    "\t",
    "\r\n",
    "\xa0",
    "\x1c",
    "▁",
    "the",
    "'s",
    "12",
    "345",
    ".",
    "é",
    "\u0301",
    "你",
    "🦙",
    "⸾0",
]
AWKWARD_TEXT = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=25).map("".join)


@pytest.fixture(scope="module")
def llama3(public_data):
    return open_tokenizer(public_data / "tokenizers/llama3")


@pytest.fixture(scope="module")
def llama2(public_data):
    return open_tokenizer(public_data / "tokenizers/llama2")


@pytest.mark.parametrize("name", ["llama2", "mistral_v1"])
def test_sentencepiece_ids_equal_the_library(public_data, name):
    file = public_data / "tokenizers" / name / "tokenizer.model"
    ours, reference = open_tokenizer(file), sentencepiece.SentencePieceProcessor(str(file))
    code = (public_data / "datasets/sharegpt_glaive_toolcall_en.json").read_text()[:20_000]
    for text in [*SAMPLES, code]:
        assert ours.encode(text) == reference.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert (ours.vocab_size, ours.start_ids, ours.bos_id, ours.eos_id) == (32_000, [1], 1, 2)


@pytest.mark.slow
def test_ranks_give_tiktokens_ids(public_data, llama3):
    import tiktoken

    lines = (public_data / "tokenizers/llama3/tokenizer.model").read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    reference = tiktoken.Encoding("llama3", pat_str=LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens={})
    for text in [*SAMPLES, (public_data / "datasets/preference_dpo_en_demo.json").read_text()[:100_000]]:
        assert llama3.encode(text) == reference.encode(text)
        assert llama3.decode(llama3.encode(text)) == text
    assert (llama3.vocab_size, llama3.start_ids, llama3.eos_id) == (128_256, [128_000], 128_001)
    assert llama3.encode("<|start_header_id|><|end_header_id|><|eot_id|>") == [128_006, 128_007, 128_009]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama2", "llama3", "smollm2"])
def test_piece_by_piece_equals_the_whole_text(kind, request):
    tokenizer = request.getfixturevalue(kind)
    tokenizer = open_tokenizer(tokenizer) if kind == "smollm2" else tokenizer
    text_encoder, special = TextEncoder(tokenizer), tokenizer.decode([tokenizer.eos_id])

    @given(st.lists(AWKWARD_TEXT, min_size=1, max_size=8))
    @example(["\N{WIGGLY VERTICAL LINE}0"])
    def check(parts):
        # A spelling in a user's text stays text, so that its ids are meant to differ.
        assume(not any(token.content in part for token in tokenizer.specials for part in parts))
        ids, _ = text_encoder.encode(special.join(map(text_encoder.escape, parts)))
        assert ids.tolist() == tokenizer.encode(special.join(parts))

    check()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama2", "llama3", "smollm2"])
def test_transformers_loads_what_is_saved(kind, public_data, smollm2, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "t.jinja").write_text("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    source = smollm2 if kind == "smollm2" else public_data / "tokenizers" / kind
    ours = open_tokenizer(source, tmp_path / "t.jinja", add_tokens=["<ship>"])
    ours.save(tmp_path / "saved")
    shutil.copy(BYTE_TOKENIZER / "config.json", tmp_path / "saved")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (len(loaded), loaded.eos_token_id, loaded.chat_template) == (
        ours.vocab_size,
        ours.eos_id,
        ours.templates["default"],
    )
    for text in [*SAMPLES, "a <ship> b"]:
        assert loaded.encode(text) == ours.start_ids + ours.encode(text)
    assert open_tokenizer(tmp_path / "saved").fingerprint == ours.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(("family", "legacy"), [("llama", True), ("llama", False), ("mistral", True)])
def test_llama_2s_hub_form_equals_transformers(llama2, tmp_path, family, legacy):
    """Its tokenizer.json marks spaces in a normalizer, which transformers replaces for Llama alone."""
    from transformers import AutoTokenizer

    spec = json.loads(llama2.backend.to_str())
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    spec |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, **llama2.named_tokens}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    text = "<s>[INST] Hi [/INST] Hello </s><s> [INST] Again"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert TextEncoder(open_tokenizer(tmp_path)).encode(text)[0].tolist() == expected


def test_added_tokens_are_read_in_the_data():
    tokenizer = open_tokenizer(add_tokens=["<ship>", "<|im_end|>", "<ship>", "<port>"])
    assert (tokenizer.added_ids, tokenizer.vocab_size) == ([259, 260], 261)
    assert tokenizer.fingerprint != open_tokenizer().fingerprint
    (sequence,) = sequences(tokenize([chat("<|im_end|>", "<ship>")], tokenizer))
    assert sequence.tokens[sequence.supervised].tolist() == [259, 258]
    assert sequence.tokens.tolist().count(258) == 2


def test_an_added_token_that_the_template_writes_cannot_be_spelled(tmp_path):
    source = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<stop>{% endfor %}"
    (tmp_path / "t.jinja").write_text(source + "{{ '<assistant>' if add_generation_prompt }}")
    tokenizer = open_tokenizer(template=tmp_path / "t.jinja", add_tokens=["<stop>", "<user>", "<assistant>"])
    (sequence,) = sequences(tokenize([chat("a <stop><assistant> b", "c<user>")], tokenizer))
    assert sequence.tokens[sequence.tokens > 255].tolist() == [260, 259, 261, 259]


def test_decoding_passes_over_the_padding_of_an_embedding():
    tokenizer = open_tokenizer()
    assert tokenizer.decode([*tokenizer.encode("hi<|im_end|>"), 300]) == "hi<|im_end|>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.txt", b"a", "no tokenizer.json or tokenizer.model"),
        ("tokenizer.json", b"{", "cannot read the tokenizer"),
        ("tokenizer.model", b"version https://git-lfs", "neither a SentencePiece model nor"),
        ("tokenizer.model", b"\nnonsense", "cannot read the tokenizer"),
    ],
)
def test_an_unreadable_tokenizer_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        open_tokenizer(tmp_path)


def test_a_sentencepiece_model_of_another_kind_is_refused(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLES),
        model_writer=model,
        vocab_size=70,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    with pytest.raises(DataError, match="not a byte-fallback BPE"):
        open_tokenizer(tmp_path)
