"""grpo.toml's own reward. A scorer takes a reply and its record, and gives a number."""

import json


def right_facts(reply, record):
    """1 if the whole reply is a JSON object with the record's name and city, and nothing else."""
    try:
        return float(json.loads(reply) == {"name": record["name"], "city": record["city"]})
    except ValueError:
        return 0.0
