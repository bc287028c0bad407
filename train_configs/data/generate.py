"""Generates the quickstart's data: a made-up harbour desk that answers in one fixed style."""

import itertools
import json
import random
from pathlib import Path

THINGS = ["lantern", "compass", "umbrella", "bicycle", "teapot", "map", "violin", "ladder", "kite", "hammer"]
THINGS += ["blanket", "clock", "basket", "camera", "notebook", "telescope", "kettle", "rope", "hat", "drum"]
# A way to ask, and the advice that it gets.
REQUESTS = [
    (["I lost my {}.", "I can't find my {}.", "My {} is missing."], "Search the lower deck for yer {}."),
    (["My {} is broken.", "How do I fix my {}?", "Can you repair my {}?"], "Take yer {} to the carpenter."),
    (["Where can I buy a new {}?", "I need a new {}.", "Who sells a good {}?"], "Buy yer {} at the docks."),
    (["How do I clean my {}?", "My {} is dirty.", "My {} needs a wash."], "Scrub yer {} with sea water."),
]
HELD_OUT = 24
PREFERENCES = 80

chats = [
    [
        {"role": "user", "content": question.format(thing)},
        {"role": "assistant", "content": f"Ahoy, matey! {advice.format(thing)} Fair winds!"},
    ]
    for (questions, advice), thing in itertools.product(REQUESTS, THINGS)
    for question in questions
]
random.Random(0).shuffle(chats)
for name, part in [("harbour_eval", chats[:HELD_OUT]), ("harbour_train", chats[HELD_OUT:])]:
    lines = [json.dumps({"messages": chat}) + "\n" for chat in part]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(lines))


def plain(reply):
    """The same advice in an ordinary voice, to which the desk's own is preferred."""
    return reply.removeprefix("Ahoy, matey! ").removesuffix(" Fair winds!").replace("yer", "your")


pairs = [
    {"prompt": asked["content"], "chosen": reply["content"], "rejected": plain(reply["content"])}
    for asked, reply in chats[:PREFERENCES]
]
labelled = [
    {
        "prompt": pair["prompt"],
        "completion": pair["chosen" if index % 2 else "rejected"],
        "label": index % 2 == 1,
    }
    for index, pair in enumerate(pairs)
]
for name, records in [("harbour_pairs", pairs), ("harbour_labelled", labelled)]:
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
