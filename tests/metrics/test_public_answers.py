"""How often the built-in scorers pay right and wrong public answers. `pytest -s` prints the counts."""

import os
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import pytest

from torchft import Config
from torchft.data.files import FileSource, numbered_rows
from torchft.data.prompts import Prompt
from torchft.generation.prompts import prompt_reader
from torchft.generation.scorers import Scorer
from torchft.pretrained.spec import open_spec


def read(file: Path, prompt: str, completion: str) -> list[Prompt]:
    """The file's records, as a run reads them."""
    spec = open_spec(Config.from_toml("debug.toml", {"data.prompt": prompt, "data.completion": completion}))
    reader = prompt_reader(spec.text)
    return [reader.read(*row) for row in numbered_rows([FileSource(file)])]


def respelled(answer: str) -> str:
    """The same value in other characters, which a comparison of texts would not pay."""
    answer = re.sub(r"^(-?)\\d?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", answer)
    return answer + ".0" if re.fullmatch(r"-?\d+", answer) else answer.replace(r"\frac", r"\dfrac")


def changed(answer: str, which: int) -> str | None:
    """The answer with its first (0) or last (-1) run of digits raised by one. None if it has no digit."""
    if not (numbers := list(re.finditer(r"\d+", answer))):
        return None
    digits = numbers[which]
    return answer[: digits.start()] + str(int(digits[0]) + 1).zfill(len(digits[0])) + answer[digits.end() :]


def paid(name: str, prompts: list[Prompt], rewrite: Callable[[str], str | None]) -> tuple[int, int]:
    """How many replies the scorer pays, and of how many. Each ends in a record's answer, rewritten."""
    scores = [
        Scorer(name)(each.place, rf"It takes 2 steps. So it is $\boxed{{{answer}}}$.", {}, each.answers)
        for each in prompts
        if (answer := rewrite(each.reference or ""))
    ]
    return int(sum(scores)), len(scores)


def math_figures(folder: Path, every: int = 1) -> dict[str, tuple[int, int]]:
    """The scorers on MATH-500, or on a sample of it. last_number gets the records that it does not refuse."""
    prompts = read(folder / "verl_math.parquet", "{prompt}", "{reward_model.ground_truth}")[::every]
    numeric = [each for each in prompts if not Scorer("last_number").cannot_match(each.answers)]
    rewrites: dict[str, Callable[[str], str | None]] = {
        "right": str,
        "right, respelled": respelled,
        "first number changed": lambda answer: changed(answer, 0),
        "last number changed": lambda answer: changed(answer, -1),
    }
    return {
        f"{name}, {kind}": paid(name, records, rewrite)
        for name, records in (("math", prompts), ("last_number", numeric))
        for kind, rewrite in rewrites.items()
    }


def list_figures(folder: Path) -> dict[str, tuple[int, int]]:
    """exact_match on Natural Questions, whose records list their accepted answers."""
    prompts = read(folder / "nq.jsonl", "{question}", "{golden_answers}")
    replies = {
        "accepted": [(each, answer) for each in prompts for answer in each.record["golden_answers"]],
        "another question's": [
            (each, other.record["golden_answers"][0]) for each, other in pairwise(prompts)
        ],
    }
    scorer = Scorer("exact_match")
    return {
        f"exact_match, {kind}": (int(sum(scorer("", reply, {}, x.answers) for x, reply in pairs)), len(pairs))
        for kind, pairs in replies.items()
    }


@pytest.mark.slow
def test_public_answers_are_paid_and_changed_ones_are_not(public_data):
    folder = public_data / "datasets"
    every = 1 if os.environ.get("TORCHFT_TEST_ALL_RECORDS") else 12
    for label, (paid, total) in (math_figures(folder, every) | list_figures(folder)).items():
        print(f"{label}: {paid} of {total} paid")
        if "changed" in label:
            assert paid <= 5 / every < total, label
        elif "another" in label:
            assert paid == 0 < total, label
        else:
            assert paid == total > 0, label
