"""`torchft eval`: a model's loss, perplexity and task metrics on some data."""

import argparse
import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchft.config import Config
from torchft.config.section import SCORERS
from torchft.errors import UserError
from torchft.launcher import exit_codes
from torchft.launcher.process import reuse_host_memory

if TYPE_CHECKING:
    from torchft.pretrained.saved_model import SavedModel

logger = logging.getLogger(__name__)

_SCORER_KEYS = ("eval.metrics", "grpo.rewards", "grpo.reward_weights")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="RUN_OR_MODEL", help="a run, checkpoint, adapter, folder or hub name"
    )
    parser.add_argument("--data", metavar="FILE", nargs="+", required=True, help="paths or globs")
    parser.add_argument("--config", metavar="FILE", help="take the scorers that this TOML file names")
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint, not its newest")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--to", metavar="FILE", type=Path, help="keep each record with its reply and scores")
    parser.epilog = (
        "A run's own settings apply. Keys such as --eval.metrics exact_match override them.\n"
        "A scorer's file is run only if this command or its --config names it."
    )


def run(args: argparse.Namespace) -> int:
    reuse_host_memory()
    from torchft.data.files import find_files
    from torchft.data.replies_file import RepliesFile
    from torchft.distributed.process_groups import launched_ranks
    from torchft.train.evaluation import evaluate_model

    saved = _without_old_limit(_open_with_named_code(args), args)
    files = [file for entry in args.data for file in find_files(entry)] if args.to else []
    if args.to and not (saved.spec.config.eval.metrics or saved.spec.config.grpo.rewards):
        raise UserError(
            "--to keeps the replies that are scored: add a scorer, as in --eval.metrics exact_match"
        )
    output = RepliesFile(args.to, files) if args.to else None
    with launched_ranks(saved.spec.config.parallel) as ranks, _printing_to_stderr():
        results, examples, replies = evaluate_model(saved, args.data, ranks)
    if ranks.rank > 0:
        return exit_codes.FINISHED
    loss = results.pop("loss", None)
    perplexity = None if loss is None else math.exp(min(loss, 700))  # a larger power overflows
    if args.json:
        others = {f"eval_{name}": value for name, value in results.items()}
        print(json.dumps({"eval_loss": loss, "perplexity": perplexity, "examples": examples} | others))
    else:
        figures = "".join(f"{name} {value:.4f}, " for name, value in results.items())
        losses = "" if loss is None else f"loss {loss:.4f}, perplexity {perplexity:.2f}, "
        print(f"{losses}{figures}over {examples:,} examples")
    if output:
        output.write(replies)
    return exit_codes.FINISHED


def _open_with_named_code(args: argparse.Namespace) -> "SavedModel":
    """Open the model, without the scorers' files that only its checkpoint names: it may be a stranger's."""
    from torchft.pretrained.saved_model import open_saved

    named = dict(args.overrides)
    if args.config:
        given = Config.from_toml(args.config, {"model.source": args.model})
        named = {key: given.get(key) for key in _SCORER_KEYS if given.is_set(key)} | named
    saved = open_saved(args.model, overrides=named, best=args.best)

    config, changes = saved.spec.config, dict[str, Any]()
    for key in sorted({"eval.metrics", "grpo.rewards"} - named.keys()):
        if files := [entry for entry in config.get(key) if entry not in SCORERS]:
            logger.warning(
                f"the run's {key} names {', '.join(files)}, which is not run. If you trust that code, name "
                f"it in --{key}, or give the run's config file with --config"
            )
            changes[key] = [entry for entry in config.get(key) if entry in SCORERS]
    if "grpo.rewards" in changes:  # the sum of some of the rewards would not be the run's reward
        changes |= {"grpo.rewards": None, "grpo.reward_weights": None}
    return replace(saved, spec=replace(saved.spec, config=config.replace(changes)))


def _without_old_limit(saved: "SavedModel", args: argparse.Namespace) -> "SavedModel":
    """Return the model without an eval.max_tokens that its run only had by an earlier version's default."""
    from torchft.checkpoint.upgrade import has_stale_reply_limit

    config = saved.spec.config
    if not has_stale_reply_limit(config) or "eval.max_tokens" in args.overrides:
        return saved
    return replace(saved, spec=replace(saved.spec, config=config.replace({"eval.max_tokens": None})))


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """What a scorer prints must not mix with the figures, nor must the output of a program that it runs."""
    sys.stdout.flush()
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(standard_output, 1)
        os.close(standard_output)
