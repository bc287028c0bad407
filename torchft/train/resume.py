"""What may differ between a saved run and the command that resumes it."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchft.checkpoint.upgrade import DATA_VERSION, corrections_since
from torchft.config import Config, DataConfig
from torchft.config.keys import all_keys, keys_with, unread_keys
from torchft.data.dataset import Datasets
from torchft.errors import BadRecordError, ConfigError, UnreadColumnError
from torchft.model.args import ModelArgs
from torchft.optim.schedule import lr_factor
from torchft.run_metadata import RunMetadata, SavedLayout
from torchft.train.progress import Progress

logger = logging.getLogger(__name__)

_CONTENT_NAMES = {"base": "the base model", "tokenizer": "the tokenizer", "data": "the training data"}
_OR_NEW_RUN = (
    "Restore it, or start a new run under another run.dir. "
    "checkpoint.init_from starts one from this run's weights."
)

Changes = dict[str, tuple[Any, Any]]


def inherit(config: Config, saved: RunMetadata) -> Config:
    """Keep what the run pinned when it started, wherever the config leaves it open."""
    before, pins = saved.config, []
    if config.precision.policy == "auto":
        pins.append("precision.policy")
    unread = unread_keys(config.train.objective, config.train.dpo_loss)
    for key in keys_with(kept="if_unset") + keys_with(kept="if_section_unset"):
        section = getattr(config, key.partition(".")[0])
        is_set = config.is_set(key) if all_keys()[key].traits.kept == "if_unset" else section.model_fields_set
        if section is not None and not is_set and key not in unread:
            pins.append(key)
    if config.get("adapter.init_from") or config.checkpoint.init_from:
        pins += _first_stage_pins(config, before)
    # Scores stay comparable with the earlier ones. GRPO's limit follows grpo.max_tokens.
    gains_scorers = config.eval.metrics and not before.eval.metrics
    if not (config.is_set("eval.max_tokens") or config.needs.sampling or gains_scorers):
        pins.append("eval.max_tokens")
    # A branch may have moved on since.
    same_request = config.model.revision in (None, saved.base.asked_revision)
    if config.model.source == before.model.source and same_request:
        pins.append("model.revision")
    return config.replace({key: before.get(key) for key in pins})


def _first_stage_pins(config: Config, before: Config) -> list[str]:
    """The keys that a second stage took over from the first, which may be gone or have gone on since."""
    sections = {"model": before.model, "adapter": before.adapter if config.adapter else None}
    keys = [f"{section}.{key}" for section, table in sections.items() for key, _ in table or ()]
    pins = [key for key in keys if not config.is_set(key) and key != "model.revision"]
    if set(config.model.add_tokens) <= set(before.model.add_tokens):
        pins.append("model.add_tokens")
    given, taken = config.checkpoint.init_from, before.checkpoint.init_from
    if given and taken and Path(taken).is_relative_to(given):  # a run, and the checkpoint that it led to
        pins.append("checkpoint.init_from")
    return pins


def changes_between(before: Config, after: Config) -> Changes:
    """Each key that differs, with its value then and now."""
    pairs = {key: (before.get(key), after.get(key)) for key in all_keys()}
    return {key: pair for key, pair in pairs.items() if _canonical(key, pair[0]) != _canonical(key, pair[1])}


def check_model(saved: RunMetadata, args: ModelArgs | None, config: Config) -> None:
    if (saved.model is None) != (args is None):
        how = "with" if saved.model is None else "without"
        raise ConfigError(f"the run in {config.run.dir} was trained {how} Trainer(model=...). {_OR_NEW_RUN}")


def check_changes(saved: RunMetadata, config: Config) -> None:
    changes = changes_between(saved.config, config)
    fixed = _among(changes, keys_with(resume="fixed"))
    if fixed:
        raise ConfigError(
            f"the run in {config.run.dir} cannot go on with this config:\n{_describe(fixed)}\n{_OR_NEW_RUN}"
        )
    _need_allow_changes(_among(changes, keys_with(resume="ask") + keys_with(resume=None)), config)


def check_content(kind: str, same: bool, saved: RunMetadata, config: Config) -> None:
    """Refuse a base, tokenizer or dataset whose fingerprint is not the saved one."""
    if same:
        return
    name = _CONTENT_NAMES[kind]
    deciding = [key for key in keys_with(resume="content") if kind in (all_keys()[key].traits.decides or ())]
    causes = _describe(_among(changes_between(saved.config, config), deciding))
    raise ConfigError(
        f"{name} is not what the run in {config.run.dir} was trained with:\n"
        f"{causes or '  the config is the same, so the content has changed'}\n{_OR_NEW_RUN}"
    )


def check_eval_data(before: str | None, after: str | None, prepared: bool) -> None:
    if before != after and prepared:
        raise ConfigError(
            "the held-out data has changed, and the objective has no reference from the starting model for "
            f"the new examples. {_OR_NEW_RUN}"
        )
    if before and after and before != after:
        logger.warning(
            "the held-out data has changed, so earlier evaluation losses are not comparable, and the best "
            "step is chosen afresh"
        )


def check_classes(before: dict[str, str], after: dict[str, str], config: Config) -> None:
    """A program can replace the objective or the optimizer, which the config does not show."""
    pairs = {f"the {role}'s class": (before[role], name) for role, name in after.items()}
    _need_allow_changes({key: pair for key, pair in pairs.items() if pair[0] != pair[1]}, config)


def check_dependencies(before: dict[str, str], after: dict[str, str], config: Config) -> None:
    """An objective's other models and functions, which the config names at most by their places."""
    pairs = {name: (before[name], value) for name, value in after.items() if name in before}
    _need_allow_changes({name: pair for name, pair in pairs.items() if pair[0] != pair[1]}, config)


def check_kernels(before: dict[str, str] | None, after: dict[str, str]) -> None:
    if before is None:
        logger.info("this checkpoint does not name its kernels, so the run may go on within rounding only")
    if before is None or before == after:
        return
    changes = {part: (before.get(part), after.get(part)) for part in before | after}
    logger.warning(
        "resuming with other kernels, so the run goes on within rounding and not bit for bit:\n%s",
        _describe({part: pair for part, pair in changes.items() if pair[0] != pair[1]}),
    )


def check_length(earlier: Config, config: Config, progress: Progress, epoch_size: int) -> None:
    """A run may always grow. Say what that does to the learning rate, whose schedule spans it all."""
    if (earlier.train.steps, earlier.train.epochs) == (config.train.steps, config.train.epochs):
        return
    before, after = (progress.total_steps(each.train, epoch_size) for each in (earlier, config))
    if after < progress.step:
        raise ConfigError(
            f"the run in {config.run.dir} is at step {progress.step}, past the end of this config. "
            "Raise train.steps or train.epochs, or choose another run.dir."
        )
    if after < before:
        _need_allow_changes({"the length in steps": (before, after)}, config)
    elif after > before:
        last, following = (
            _learning_rate(earlier, progress.step, before),
            _learning_rate(config, progress.step + 1, after),
        )
        effect = (
            f" The schedule now spans the new length, so the learning rate goes from {last:.3g} "
            f"at step {progress.step} to {following:.3g} at step {progress.step + 1}."
        )
        logger.warning(
            "extending the run from %d to %d steps.%s", before, after, effect * (last != following)
        )


def _learning_rate(config: Config, step: int, total_steps: int) -> float:
    return (config.optimizer.lr or 0.0) * lr_factor(config.schedule, step, total_steps) if step else 0.0


def _need_allow_changes(changes: Changes, config: Config) -> None:
    if changes and not config.run.allow_changes:
        raise ConfigError(
            f"{config.run.dir} holds a run with other settings:\n{_describe(changes)}\n"
            "For a new run, choose another run.dir. To go on like this, set run.allow_changes = true."
        )
    if changes:
        logger.warning("resuming with changed settings:\n%s", _describe(changes))


def _among(changes: Changes, names: list[str]) -> Changes:
    return {key: pair for key, pair in changes.items() if key in names}


def _canonical(key: str, value: Any) -> Any:
    traits = all_keys()[key].traits
    if traits.path == "code":  # their folder may have moved
        return [os.path.basename(entry) for entry in value]
    if key == "adapter.train_tokens":  # their order is that of the saved rows
        return value or []
    return set(value or ()) if traits.unordered else value


def _describe(changes: Changes) -> str:
    def show(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    return "\n".join(
        f"  {key}: was {show(before)}, is now {show(after)}" for key, (before, after) in changes.items()
    )


def same_request(saved: SavedLayout, asked: dict[str, Any]) -> bool:
    """Whether the same layout is asked for."""
    return all(saved.asked.get(key) == value for key, value in asked.items())


def read_again(read: Callable[[DataConfig], Datasets], saved: RunMetadata, config: Config) -> Datasets:
    """A saved run's data. With run.allow_changes, it is read without what today's rules refuse."""
    data = config.data
    while True:
        try:
            return read(data)
        except (BadRecordError, UnreadColumnError) as error:
            if not config.run.allow_changes:
                if saved.data_version < DATA_VERSION:
                    check_new_reading(str(error), saved, config)
                raise
            if isinstance(error, UnreadColumnError):
                logger.warning("going on without the column %s: %s", error.column, error)
                data = data.model_copy(update={"ignore_columns": [*data.ignore_columns, error.column]})
            else:
                data = data.model_copy(update={"bad_records": "skip"})


def check_new_reading(found: str, saved: RunMetadata, config: Config) -> None:
    """The run began under older rules for reading records, and its data now gives other tokens or fails."""
    corrections = corrections_since(saved.data_version)
    difference = (
        f"the run in {config.run.dir} began with an earlier torchft, and its data now reads "
        f"differently: {found}\n"
        f"Unless the files have changed, that is a correction. {corrections}"
    )
    if not config.run.allow_changes:
        raise ConfigError(
            f"{difference}\nTo go on with the new reading, without the records and columns it refuses, set "
            "run.allow_changes = true. `torchft data` shows it."
        )
    logger.warning("%s\nGoing on with the new reading, from the same position in the epoch.", difference)
