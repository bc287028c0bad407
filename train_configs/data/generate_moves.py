"""Generates grpo.toml's prompts: a sentence about a move, whose facts are wanted as JSON."""

import itertools
import json
import random
from pathlib import Path

NAMES = ["Anna", "Ben", "Carla", "David", "Elena", "Frank", "Grace", "Hugo", "Irene", "Jack"]
NAMES += ["Karen", "Leo", "Maria", "Nina", "Oscar", "Paul", "Rosa", "Sam", "Tina", "Victor"]
NAMES += ["Wendy", "Yusuf", "Zoe", "Adam", "Bella", "Chris", "Diana", "Eric", "Fiona", "George"]
CITIES = ["Paris", "Rome", "Oslo", "Lima", "Cairo", "Tokyo", "Berlin", "Madrid", "Dublin", "Vienna"]
CITIES += ["Sydney", "Boston", "Lisbon", "Seoul", "Athens", "Prague", "Denver", "Mumbai", "Toronto", "Miami"]
CITIES += ["Chicago", "Geneva", "Munich", "Havana", "Naples", "Dallas", "Warsaw", "Manila"]
SENTENCES = [
    "{name} moved to {city} last year.",
    "After college, {name} found a job in {city}.",
    "{name} has lived in {city} since May.",
    "{city} is now home to {name}.",
]
REQUEST = ' Extract "name" and "city" as JSON, and say nothing else.'
HELD_OUT = 100

draw = random.Random(0)
# No name comes twice with the same city, so the held-out prompts are of facts that training never sees.
records = [
    {"prompt": draw.choice(SENTENCES).format(name=name, city=city) + REQUEST, "name": name, "city": city}
    for name, city in draw.sample(list(itertools.product(NAMES, CITIES)), HELD_OUT + 200)
]
for file, part in [("moves_eval", records[:HELD_OUT]), ("moves_train", records[HELD_OUT:])]:
    Path(__file__).with_name(f"{file}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in part))
