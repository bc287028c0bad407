"""Generates the data of agent_sft.toml and agent.toml: questions about where a captain's ship lies.

The answer takes two calls, of which the second needs the first's result. The chats for supervised training
show how to call tools, but two in three stop after the first call, so there is something left to learn.
"""

import itertools
import json
import random
from pathlib import Path

CAPTAINS = ["Anna", "Ben", "Carla", "David", "Elena", "Frank", "Grace", "Hugo", "Irene", "Jack"]
CAPTAINS += ["Karen", "Leo", "Maria", "Nina", "Oscar", "Paul", "Rosa", "Sam", "Tina", "Victor"]
SHIPS = ["Gull", "Dawn", "Star", "Wave", "Pearl", "Swan", "Storm", "Hope", "Fox", "Moon"]
SHIPS += ["Rose", "Eagle", "Arrow", "Coral", "Whale", "Comet", "Spirit", "Hawk", "Sun", "Tide"]
QUESTIONS = ["Where is captain {}?", "Where do I find captain {}?", "I am looking for captain {}."]
SIZES = {"berths_chats": 96, "berths_train": 160, "berths_eval": 32}


def tool(name, description, parameter, meaning, result):
    """Describe a method of harbour_office.py as torchft does."""
    properties = {parameter: {"type": "string", "description": meaning}}
    arguments = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": arguments, "return": {"type": result}}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "find_berth", "Give the number of the berth where a ship lies.", "ship", "The ship's name.", "integer"
    ),
    tool(
        "find_ship",
        "Give the name of the ship that a captain commands.",
        "captain",
        "The captain's first name.",
        "string",
    ),
]


def call(name, result, **arguments):
    """Return the two turns of a call and its result."""
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": str(result)}]


def chat(record, finishes):
    turns = [{"role": "user", "content": record["prompt"]}]
    turns += call("find_ship", record["ship"], captain=record["captain"])
    answer = f"Aboard the {record['ship']}."
    if finishes:
        turns += call("find_berth", record["berth"], ship=record["ship"])
        answer = f"At berth {record['berth']}."
    return {"messages": [*turns, {"role": "assistant", "content": answer}], "tools": TOOLS}


draw = random.Random(0)
# No captain comes twice with the same ship, and a berth is drawn anew each time, so nothing can be memorized.
pairs = iter(draw.sample(list(itertools.product(CAPTAINS, SHIPS)), sum(SIZES.values())))
for file, size in SIZES.items():
    records = [
        {"prompt": draw.choice(QUESTIONS).format(captain), "captain": captain, "ship": ship}
        | {"berth": draw.randint(10, 99)}
        for captain, ship in itertools.islice(pairs, size)
    ]
    if file == "berths_chats":
        records = [chat(record, finishes=number % 3 == 0) for number, record in enumerate(records)]
    Path(__file__).with_name(f"{file}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
