"""log.mlflow_experiment, on MLflow's file store and against its own server."""

import logging
import os
import shutil
import threading
import traceback
from pathlib import Path

import pytest

from harness.servers import MLflowServer, free_ports
from tests.support.runs import logged, tiny_config, train
from torchft.errors import ConfigError
from torchft.metrics.dashboards import MLflow

PASSWORD = "hunter2hunter2"


@pytest.fixture(autouse=True)
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return pytest.importorskip("mlflow").MlflowClient()


def runs(client):
    return client.search_runs([client.get_experiment_by_name("tests").experiment_id])


def dashboard(run_dir, step=0):
    return MLflow("tests", run_dir, tiny_config(run_dir), step, lambda: "finished")


def check_one_run_across_resumes(client, tmp_path):
    class Crash:
        def on_step(self, trainer, metrics):
            assert [run.info.status for run in runs(client)] == ["RUNNING"]
            raise RuntimeError("crash")

    run_dir, mirror = tmp_path / "run", f"file://{tmp_path / 'remote'}"
    settings = {"log.mlflow_experiment": "tests", "checkpoint.mirror": mirror, "train.global_batch_size": 2}
    config = tiny_config(run_dir, None, settings)
    train(config, stop_at=2)
    assert [run.info.status for run in runs(client)] == ["KILLED"]
    with pytest.raises(RuntimeError, match="crash"):
        train(config, callbacks=[Crash()])
    assert [run.info.status for run in runs(client)] == ["FAILED"]
    shutil.rmtree(run_dir)
    train(config)

    (run,) = runs(client)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert run.info.end_time > run.info.start_time
    assert run.data.params["train.steps"] == "4"
    points = {(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "train/loss")}
    assert sorted(points) == list(enumerate(logged(run_dir), 1))


def check_samples_and_odd_metrics(client, tmp_path):
    mlflow = dashboard(tmp_path)
    mlflow.scalars(3, {"train/a:b%": 1.5, "train/grad_norm": float("inf"), "train/loss": float("nan")})
    mlflow.samples(3, {"Hello": "Ahoy"})
    for step in range(1001):  # more than its server takes at once
        mlflow.scalars(step, {"train/lr": 0.5})
    mlflow.close()
    run = client.get_run((tmp_path / "mlflow_id").read_text())
    assert run.data.metrics.keys() == {"train/a_b_", "train/grad_norm", "train/loss", "train/lr"}
    assert len(client.get_metric_history(run.info.run_id, "train/lr")) == 1001
    file = client.download_artifacts(run.info.run_id, "samples/step-000003.txt", str(tmp_path))
    assert Path(file).read_text() == "> Hello\nAhoy"


@pytest.mark.slow
def test_it_is_one_run_across_resumes_and_a_restore_from_the_mirror(client, tmp_path):
    check_one_run_across_resumes(client, tmp_path)


def test_samples_and_odd_metrics_arrive(client, tmp_path):
    check_samples_and_odd_metrics(client, tmp_path)


def test_a_run_that_was_deleted_is_begun_again(client, tmp_path):
    dashboard(tmp_path).close()
    client.delete_run((tmp_path / "mlflow_id").read_text())
    dashboard(tmp_path, step=2).close()
    assert [run.info.run_id for run in runs(client)] == [(tmp_path / "mlflow_id").read_text()]


def test_a_store_that_hangs_and_then_fails_holds_up_nothing_and_is_warned_of_once(
    client, tmp_path, monkeypatch, caplog
):
    mlflow, held, released = dashboard(tmp_path), threading.Event(), threading.Event()

    def log_batch(*_):
        held.set()
        assert released.wait(60)
        raise ConnectionError("no route")

    monkeypatch.setattr(type(client), "log_batch", log_batch)
    mlflow.scalars(1, {"train/loss": 1})
    assert held.wait(60)
    mlflow.scalars(2, {"train/loss": 1})
    mlflow.flush()
    released.set()
    mlflow.close()
    assert caplog.text.count("MLflow misses") == caplog.text.count("no route") == 1
    assert [run.info.status for run in runs(client)] == ["FINISHED"]


def test_a_server_that_is_not_there_is_named_without_its_password(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "torchft")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@{address}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(ConfigError, match=f"did not start at http://{address}.*Connection refused") as raised:
        dashboard(tmp_path)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert f"connecting to MLflow at http://{address}" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(
    "TORCHFT_TEST_MLFLOW" not in os.environ, reason="TORCHFT_TEST_MLFLOW does not name mlflow"
)
def test_against_its_own_server(client, tmp_path, monkeypatch, capfd):
    with MLflowServer(os.environ["TORCHFT_TEST_MLFLOW"], tmp_path / "server") as server:
        uri = server.environment["MLFLOW_TRACKING_URI"].replace("://", f"://me:{PASSWORD}@")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        check_one_run_across_resumes(type(client)(), tmp_path)
        check_samples_and_odd_metrics(type(client)(), tmp_path)
    assert PASSWORD not in "".join(capfd.readouterr())
