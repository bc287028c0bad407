"""Runs side by side: the settings in which they differ, and each one's best evaluation."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchft.config import Config
from torchft.config.keys import all_keys
from torchft.errors import UserError
from torchft.metrics.logger import as_score, evaluations
from torchft.run_dir import RunDirectory

logger = logging.getLogger("torchft")


def compare(run_dirs: Sequence[Path]) -> list[dict[str, Any]]:
    """Return a row for each run, with its folder, its state, its settings and its best evaluation.

    The settings are only those in which the runs differ. The evaluation is a line of the run's metrics.jsonl.
    """
    configs = []
    for folder in run_dirs:
        if not (RunDirectory(str(folder)).status() and (folder / "config.toml").is_file()):
            raise UserError(f"{folder} is not a run: give directories as in run.dir")
        configs.append(Config.from_toml(folder / "config.toml"))
    differing = [
        key
        for key in all_keys()
        if key != "run.dir" and any(each.get(key) != configs[0].get(key) for each in configs)
    ]
    if {"data.eval", "data.eval_fraction"} & set(differing):
        logger.warning("the runs name different held-out data, so their figures may not be comparable")
    return [
        {
            "run": str(folder),
            "state": RunDirectory(str(folder)).status().get("state"),
            "settings": {key: config.get(key) for key in differing},
            "best": _best_evaluation(folder, config.eval.best),
        }
        for folder, config in zip(run_dirs, configs, strict=True)
    ]


def _best_evaluation(folder: Path, best: str) -> dict[str, float]:
    """Return a run's evaluation with the best value of the metric `best`, or {} if it has none.

    As for the best checkpoint, the evaluation before training does not count, and the newest of equals wins.
    """
    scored = [each for each in evaluations(folder) if each["step"] and each.get(f"eval_{best}") is not None]
    line = min(reversed(scored), key=lambda each: as_score(best, each[f"eval_{best}"]), default={})
    return {name: value for name, value in line.items() if name != "samples"}
