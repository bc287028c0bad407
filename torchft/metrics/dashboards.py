"""TensorBoard, Weights & Biases and MLflow. Each shows a resumed run as the same run."""

import logging
import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Any, Protocol

from torchft.config import Config
from torchft.config.keys import flatten
from torchft.errors import ConfigError
from torchft.run_dir import State
from torchft.urls import describe_error, without_credentials

logger = logging.getLogger("torchft")  # the command line hides all but the warnings of torchft.metrics

_MLFLOW_EXIT_SECONDS = 60


class Dashboard(Protocol):
    """A `Dashboard` shows a run's metrics as curves, and its replies to eval.prompts as text."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def samples(self, step: int, replies: Mapping[str, str]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """`TensorBoard` writes event files in the run's directory. `step` is the step resumed from, or 0."""

    def __init__(self, run_dir: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what an interrupted attempt wrote after the checkpoint.
        self._writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=step + 1 if step else 0)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def samples(self, step: int, replies: Mapping[str, str]) -> None:
        for number, (prompt, reply) in enumerate(replies.items(), 1):
            # TensorBoard renders Markdown, in which an indented block stays plain text.
            self._writer.add_text(f"samples/{number}", indent(f"{prompt}\n\n{reply}", "    "), step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """`WeightsAndBiases` logs to a W&B run, whose id it keeps in the run's directory for a resume."""

    def __init__(self, project: str, run_dir: Path, config: Config, step: int) -> None:
        import wandb

        id_file = run_dir / "wandb_id"
        if step == 0 or not id_file.exists():
            id_file.write_text(secrets.token_hex(8))
        try:
            offline = wandb.setup().settings.mode in ("offline", "dryrun")
            self._run = wandb.init(
                project=project,
                name=run_dir.name,
                id=id_file.read_text().strip(),
                resume=None if offline else "allow",  # offline, the id alone joins the attempts
                dir=run_dir,
                reinit="create_new",  # leaves the calling program's own W&B run alone
                # Its metadata has the command line, where a mirror's URL may have credentials.
                settings=wandb.Settings(
                    console="off", quiet=True, x_disable_meta=bool(config.checkpoint.mirror)
                ),
            )
        except wandb.Error as error:
            raise ConfigError(
                f"log.wandb_project is set, but Weights & Biases did not start: {error}\n"
                "Run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        self._run.config.update(config.to_dict(), allow_val_change=True)
        # W&B's own step counter cannot go back to a checkpoint, so the curves get an axis of their own.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def samples(self, step: int, replies: Mapping[str, str]) -> None:
        texts = {
            f"samples/{n}": f"{prompt}\n\n{reply}" for n, (prompt, reply) in enumerate(replies.items(), 1)
        }
        self._run.log({"step": step, **texts})

    def flush(self) -> None:
        """Do nothing, since W&B's own process does the writing."""

    def close(self) -> None:
        self._run.finish()


class MLflow:
    """`MLflow` logs to an MLflow run, whose id it keeps in the run's directory for a resume.

    A thread talks to the server, so that no step waits for it. `state` is asked how the run has ended.
    """

    def __init__(
        self, experiment: str, run_dir: Path, config: Config, step: int, state: Callable[[], State]
    ) -> None:
        from mlflow import MlflowClient, get_tracking_uri
        from mlflow.entities import Param

        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # it may have credentials
        id_file = run_dir / "mlflow_id"
        self._state = state
        self._uri = get_tracking_uri()
        address = without_credentials(self._uri)
        logger.info("connecting to MLflow at %s", address)  # its client retries in silence, for minutes
        try:
            client = MlflowClient()  # it leaves the calling program's own MLflow run alone
            found = client.get_experiment_by_name(experiment)
            experiment_id = found.experiment_id if found else client.create_experiment(experiment)
            self._id = id_file.read_text().strip() if step and id_file.exists() else ""
            # It may have been deleted, or belong to another experiment or server.
            if self._id and client.search_runs([experiment_id], f"attributes.run_id = '{self._id}'"):
                client.update_run(self._id, status="RUNNING")
            else:
                self._id = client.create_run(experiment_id, run_name=run_dir.name).info.run_id
                id_file.write_text(self._id)
                settings = flatten(config.to_dict())
                client.log_batch(self._id, params=[Param(key, str(value)) for key, value in settings.items()])
        except Exception as error:  # each of its stores has its own
            raise ConfigError(
                f"log.mlflow_experiment is set, but MLflow did not start at {address}: "
                f"{describe_error(error, self._uri)}\nCheck MLFLOW_TRACKING_URI"
            ) from None
        self._client = client
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, name="torchft-mlflow", daemon=True)
        self._thread.start()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        for name, value in values.items():
            self._queue.put(Metric(re.sub(r"[^\w./ -]", "_", name), value, int(1000 * time.time()), step))

    def samples(self, step: int, replies: Mapping[str, str]) -> None:
        text = "\n\n".join(f"> {prompt}\n{reply}" for prompt, reply in replies.items())
        self._queue.put(lambda: self._client.log_text(self._id, text, f"samples/step-{step:06d}.txt"))

    def flush(self) -> None:
        """Do nothing, since the thread sends as fast as it can."""

    def close(self) -> None:
        """Mark the MLflow run as ended, and wait a limited time for the thread to send what is left."""
        status = {"finished": "FINISHED", "stopped": "KILLED"}.get(self._state(), "FAILED")
        self._queue.put(lambda: self._client.set_terminated(self._id, status))
        self._queue.put(None)
        self._thread.join(_MLFLOW_EXIT_SECONDS)
        if self._thread.is_alive():
            logger.warning("MLflow has not taken the last metrics. metrics.jsonl has them all")

    def _send(self) -> None:
        """Send all that is queued to the server, until the queue ends with None. This is the thread's loop.

        The queue holds metrics, which are sent in batches, and other calls to make.
        """
        items: list[Any] = []
        warned = False
        while not items or items[-1] is not None:
            items = [self._queue.get() for _ in range(max(self._queue.qsize(), 1))]
            metrics = [item for item in items if item and not callable(item)]
            calls = [item for item in items if callable(item)]
            for call in [partial(self._client.log_batch, self._id, metrics), *calls]:
                try:
                    call()
                except Exception as error:  # the client has retried already
                    if not warned:
                        cause = describe_error(error, self._uri)
                        logger.warning("MLflow misses a part of the run: %s. metrics.jsonl has it all", cause)
                    warned = True
