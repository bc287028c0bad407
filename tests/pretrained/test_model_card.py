"""The model card: what it keeps to itself, and its command for vLLM."""

import tomllib

import pytest

from tests.support.families import ON_EXPERTS
from tests.support.reference import write_adapter
from tests.support.runs import tiny_config, train
from torchft.pretrained.export import export


def test_the_card_has_none_of_the_users_texts(tiny_model, tmp_path):
    (tmp_path / "SECRET.csv").write_text("SECRET_q,SECRET_a,SECRET_note\nHi,Hello,x\n")
    texts = {
        "data.system": "SECRET code",
        "data.prompt": "SECRET {SECRET_q}",
        "data.completion": "{SECRET_a}",
    }
    texts |= {"data.train": str(tmp_path / "SECRET.csv"), "data.cache_dir": str(tmp_path / "SECRET")}
    train(tiny_config(tmp_path / "run", tiny_model, texts | {"train.steps": 0, "adapter.rank": 4}))
    card = (export(tmp_path / "run", tmp_path / "out") / "README.md").read_text()
    assert "SECRET" not in card and "system prompt" in card
    settings = tomllib.loads(card.rpartition("```toml")[2].partition("```")[0])
    assert settings["data"]["system"] == "(not shown)"
    assert (settings["train"]["objective"], settings["adapter"]["rank"]) == ("sft", 4)


@pytest.mark.parametrize("parameters", [None, ON_EXPERTS])
def test_the_card_has_vllms_flags(family, tmp_path, parameters):
    write_adapter(tmp_path / "a", family("mixtral"), target_modules=["q_proj"], target_parameters=parameters)
    card = (export(tmp_path / "a", tmp_path / "out") / "README.md").read_text()
    assert "--enable-lora --max-lora-rank 8" in card
    for flag in "--enable-mixed-moe-lora-format", '"is_3d_lora_weight": true':
        assert (flag in card) == bool(parameters)
