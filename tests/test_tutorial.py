"""The commands of docs/tutorial.md, as they are written."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.exports import folder_from, free_port
from tests.support.runs import logged
from torchft.cli.main import main

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text()
*STEPS, SERVE = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_clone(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def shell(script):
    return subprocess.run(
        ["bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True, timeout=900
    ).stdout


def pefts_exact_match(folder, step):
    """Of the model before training, and of the exported adapter."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, "runs/tickets/export") if step else model
    rows = list(csv.DictReader(Path("tickets_test.csv").read_text().splitlines()))
    system = {"role": "system", "content": re.search(r'system = "(.*)"', PAGE)[1]}
    chats = [[system, {"role": "user", "content": row["ticket"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    replies = tokenizer.batch_decode(ids, skip_special_tokens=True)
    return sum(reply.strip() == row["team"] for reply, row in zip(replies, rows, strict=True)) / len(rows)


def test_on_a_tiny_model_in_this_process(tiny_model):
    for step in STEPS:
        for part in re.split(r"^(torchft .*)$", step.replace(MODEL, str(tiny_model)), flags=re.MULTILINE):
            if part.startswith("torchft "):
                assert main(shlex.split(part)[1:]) == 0, part
            else:
                shell(part)
    assert len(logged("runs/tickets", "eval_exact_match")) == 3
    assert Path("runs/tickets/evals/step-000040.jsonl").exists() and Path("tickets.gguf").exists()
    assert [json.loads(line).keys() for line in Path("answers.jsonl").read_text().splitlines()] == [
        {"ticket", "reply", "finish_reason"}
    ] * 2


def test_as_written_against_peft_and_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{folder_from('TORCHFT_TEST_LLAMA_CPP')}")
    shell("".join(STEPS))
    before, *_, after = logged("runs/tickets", "eval_exact_match")
    assert (before, after) == (pefts_exact_match(MODEL, 0), pefts_exact_match(MODEL, 40))
    assert before < 0.1 and after > 0.7
    assert '"content":"billing"' in shell(SERVE.replace("8080", str(free_port())))
