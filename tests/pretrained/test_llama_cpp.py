"""GGUF exports in the real llama.cpp. TORCHFT_TEST_LLAMA_CPP names the folder that has llama-server."""

import json
import shutil

import pytest
import sentencepiece
import torch

from tests.support import families
from tests.support.data import open_tokenizer, stock_template
from tests.support.exports import (
    ANSWER,
    OWN_TEMPLATE,
    QUESTION,
    edit_json,
    folder_from,
    free_port,
    run_with_own_end_of_turn,
    server,
    tiny_llama2,
    with_tokenizer,
)
from tests.support.models import write_tiny_model
from tests.support.reference import FAMILIES, TOKENS, logits, reference_model
from torchft.formats.gguf_tokenizer import _PRE_TOKENIZERS
from torchft.pretrained.export import export
from torchft.pretrained.saved_model import open_saved

pytestmark = pytest.mark.slow

AWKWARD = [
    "It's 2024,  and   12345 isn't 3.14. I'LL pay $1,000 for camelCase/path\n",
    "def f(x):\n\n        return x\t# naïve café\r\n",
    "你好 🦙🦙 Привет",
    "a" + " " * 37 + "b\n\n1. one  2",
]
WITHOUT_BOS = OWN_TEMPLATE.replace("{{ bos_token }}", "")
ASKED = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module", autouse=True)
def program():
    return folder_from("TORCHFT_TEST_LLAMA_CPP") / "llama-server"


@pytest.fixture
def serve(program, tmp_path):
    def start(file, *options):
        port = free_port()
        command = [program, "-m", file, "--port", port, "--offline", "-t", 1, "-c", 512, "-np", 1, *options]
        return server(command, port, "/health", tmp_path / "server.log")

    return start


@pytest.fixture(scope="module")
def questions(public_data):
    lines = (public_data / "datasets/gsm8k_test.jsonl").read_text().splitlines()
    return [json.loads(line)["question"] for line in lines[:200]]


def to_gguf(source, folder, **options):
    return export(source, folder / "model.gguf", format="gguf", **options)


def ids_in(llama, texts):
    return [llama("/tokenize", content=text, add_special=True)["tokens"] for text in texts]


def assert_same_greedy_tokens(llama, source, prompt):
    """Without the tokens that are part of a character: the server fails on a reply that is not UTF-8."""
    tokenizer = open_tokenizer(source)
    banned = [id_ for id_ in range(259) if "\ufffd" in tokenizer.decode([id_])]
    options = {"max_new_tokens": 24, "do_sample": False, "suppress_tokens": banned}
    expected = reference_model(source).generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    options = {"n_predict": 24, "temperature": 0, "logit_bias": [[id_, False] for id_ in banned]}
    assert llama("/completion", prompt=prompt, return_tokens=True, **options)["tokens"] == expected
    assert len(set(expected)) > 5


def reply_of(llama, messages, count):
    answer = llama("/v1/chat/completions", messages=messages, max_tokens=count, temperature=0)
    (choice,) = answer["choices"]
    return choice["message"]["content"], choice["finish_reason"], answer["usage"]["prompt_tokens"]


def test_smollm2_has_transformers_ids_and_replies(serve, smollm2, questions, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(smollm2), reference_model(smollm2)
    with serve(to_gguf(smollm2, tmp_path)) as llama:
        assert ids_in(llama, questions + AWKWARD) == tokenizer(questions + AWKWARD).input_ids
        for question in ["What is the capital of France?", *questions[:2]]:
            messages = [{"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            length = inputs.input_ids.shape[1]
            reply = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, length:]
            ending = "stop" if reply[-1] == tokenizer.eos_token_id else "length"
            expected = tokenizer.decode(reply, skip_special_tokens=True), ending, length
            assert reply_of(llama, messages, 32) == expected


@pytest.mark.parametrize("name", ["llama2", "mistral_v1"])
def test_sentencepiece_ids_equal_the_librarys(serve, public_data, questions, tmp_path, name):
    file = public_data / "tokenizers" / name / "tokenizer.model"
    source = with_tokenizer(tmp_path / "source", [file], 32_000, eos_token_id=2)
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(questions + AWKWARD, add_bos=True)
    with serve(to_gguf(source, tmp_path)) as llama:
        assert ids_in(llama, questions + AWKWARD) == expected
        assert_same_greedy_tokens(llama, source, expected[0])


@pytest.mark.parametrize("name", _PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_ours(serve, public_data, questions, tmp_path, name):
    """All on Llama 3's vocabulary, whose tokens of several digits and of mixed case tell them apart."""
    source = with_tokenizer(tmp_path / "source", [], 128_256, tie_word_embeddings=True)
    open_tokenizer(public_data / "tokenizers/llama3").save(source)
    spec = json.loads((source / "tokenizer.json").read_text())
    steps, ignore_merges = _PRE_TOKENIZERS[name]
    edit_json(
        source / "tokenizer.json",
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [step | {"trim_offsets": True} for step in steps],
        },
        model=spec["model"] | {"ignore_merges": ignore_merges},
    )
    texts = [*questions, *AWKWARD, "Cửa Việt"]
    with serve(to_gguf(source, tmp_path)) as llama:
        assert ids_in(llama, texts) == [
            each.ids for each in open_tokenizer(source).backend.encode_batch(texts)
        ]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_greedy_tokens_agree(serve, tmp_path, family):
    source = write_tiny_model(tmp_path / "source", **FAMILIES[family])
    with serve(to_gguf(source, tmp_path)) as llama:
        assert_same_greedy_tokens(llama, source, TOKENS.tolist())


OTHER_FAMILIES = {name: families.FAMILIES[name] for name in ("olmo2", "granite")} | {
    "llama": families.FAMILIES["llama"] | {"num_hidden_layers": 3},  # with two, its reply is one token
    "yarn": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": families.YARN},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "mixtral": families.MIXTRAL,
    "qwen3_moe": families.QWEN_MOE | {"norm_topk_prob": True},
}


@pytest.mark.parametrize("settings", OTHER_FAMILIES.values(), ids=OTHER_FAMILIES)
def test_the_other_families_and_options_agree(serve, tmp_path, settings):
    source = families.write_family(tmp_path / "source", settings | {"pad_token_id": None})
    with serve(to_gguf(source, tmp_path)) as llama:
        assert_same_greedy_tokens(llama, source, TOKENS.tolist())


@pytest.mark.parametrize(("dtype", "ffn_dim"), [("fp32", 128), ("bf16", 128), ("q8_0", 128), ("q8_0", 100)])
def test_the_other_dtypes_stay_near(serve, tmp_path, dtype, ffn_dim):
    source = write_tiny_model(tmp_path / "source", intermediate_size=ffn_dim)
    expected = logits(reference_model(source))[-1].log_softmax(0)
    with serve(to_gguf(source, tmp_path, dtype=dtype)) as llama:
        answer = llama("/completion", prompt=TOKENS.tolist(), n_predict=1, n_probs=20, logit_bias=[[65, 99]])
    found = answer["completion_probabilities"][0]["top_logprobs"]
    assert len(found) == 20 and max(abs(each["logprob"] - expected[each["id"]]) for each in found) < 0.2


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_reply_stops_at_the_users_own_token(serve, request, tmp_path, kind):
    if kind == "bpe":
        smollm2 = request.getfixturevalue("smollm2")
        files = smollm2.glob("tokenizer*.json")
        source = with_tokenizer(tmp_path / "source", files, 49_152, eos_token_id=2, initializer_range=0.02)
    else:
        source = tiny_llama2(tmp_path / "source", request.getfixturevalue("public_data"))
    lora = {"adapter.rank": 8, "adapter.also_train": ["embed_tokens", "lm_head"]}
    run = run_with_own_end_of_turn(tmp_path / "work", source, lora)
    file, prompt = to_gguf(run, tmp_path), open_saved(run).spec.chat.encode_prompt(ASKED)[0]
    with serve(file) as llama:
        assert reply_of(llama, ASKED, 20) == (f" {ANSWER}", "stop", len(prompt))
        assert ids_in(llama, [llama("/apply-template", messages=ASKED)["prompt"]]) == [prompt]


def test_the_template_has_the_runs_arguments(serve, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    shutil.copy(stock_template("qwen3"), source / "chat_template.jinja")
    file = to_gguf(source, tmp_path, overrides={"model.template_args": {"enable_thinking": False}})
    with serve(file) as llama:
        assert llama("/apply-template", messages=ASKED)["prompt"].endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("name", ["qwen3", "llama3_2"])
def test_a_chat_gets_the_runs_system_prompt(serve, tiny_model, tmp_path, name):
    source, system = shutil.copytree(tiny_model, tmp_path / "source"), "It's \\n \"%} é 🦙\r\n\tend"
    shutil.copy(stock_template(name), source / "chat_template.jinja")
    with serve(to_gguf(source, tmp_path, overrides={"data.system": system.replace("}", "}}")})) as llama:
        chats = ASKED, *([{"role": "system", "content": text}, *ASKED] for text in (system, "Mine"))
        plain, same, other = (llama("/apply-template", messages=chat)["prompt"] for chat in chats)
    assert system in plain and plain == same and other == plain.replace(system, "Mine")


@pytest.mark.parametrize("form", ["prepend", "replace", "always", "never"])
def test_a_tokenizer_json_marks_spaces_as_ours(serve, public_data, questions, tmp_path, form):
    """Llama 2's and Mistral's hub forms, with no tokenizer.model to take scores from."""
    source = with_tokenizer(tmp_path / "source", [], 32_000, eos_token_id=2)
    (tmp_path / "own.jinja").write_text(WITHOUT_BOS)
    open_tokenizer(public_data / "tokenizers/mistral_v1", tmp_path / "own.jinja").save(source)
    (source / "tokenizer.model").unlink()
    steps = [{"type": "Prepend", "prepend": "▁"}] * (form == "prepend")
    steps += [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    marking = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    if form in ("always", "never"):
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": form, "split": False}
        marking = {"pre_tokenizer": metaspace}
    edit_json(source / "tokenizer.json", **marking)
    texts, tokenizer = [*questions, *AWKWARD, "a</s>b<s>c"], open_tokenizer(source)
    with serve(to_gguf(source, tmp_path)) as llama:
        assert ids_in(llama, texts) == [tokenizer.encode(text) for text in texts]  # the chat has no BOS
        prompt = llama("/apply-template", messages=ASKED)["prompt"]
        assert ids_in(llama, [prompt]) == [open_saved(source).spec.chat.encode_prompt(ASKED)[0]]


def test_a_chat_with_a_space_at_its_start_alone_has_our_ids(serve, public_data, tmp_path):
    source = tiny_llama2(tmp_path / "source", public_data, chat_template=WITHOUT_BOS)
    messages = [*ASKED, {"role": "assistant", "content": ANSWER}, *ASKED]
    with serve(to_gguf(source, tmp_path)) as llama:
        prompt = llama("/apply-template", messages=messages)["prompt"]
        assert ids_in(llama, [prompt]) == [open_saved(source).spec.chat.encode_prompt(messages)[0]]
