"""Real servers on loopback: seaweedfs for S3, and MLflow's own."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, suppress

import fsspec

from harness.processes import wait_for

KEY, SECRET = "test-key", "s3cr3t/of+the@store"


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def s3_environment(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Server:
    """A server's process, which can be stopped and then started again on the same ports and data."""

    def __init__(self, command, folder, environment):
        self._command, self._folder, self.environment = command, folder, environment
        self._process = None

    def start(self):
        with (self._folder / "server.log").open("a") as log:
            options = {"cwd": self._folder, "env": os.environ | self.environment, "start_new_session": True}
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, **options)
        try:
            wait_for(self._is_up)
        except BaseException:
            self.stop()
            raise

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def stop(self):
        if self._process.returncode is None:
            self.signal(signal.SIGKILL)
            self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _is_up(self):
        assert self._process.poll() is None, (self._folder / "server.log").read_text()[-2000:]
        with suppress(Exception):
            self._probe()
            return True
        return False


class S3Server(Server):
    """An S3 server with one bucket, named "bucket". `program` is the path of seaweedfs's `weed`."""

    def __init__(self, program, folder):
        folder.mkdir(parents=True, exist_ok=True)
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = free_ports(len(names))
        flags = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-dir=.", "-master.peers=none"]
        flags += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
        flags += ["-master.volumeSizeLimitMB=256", "-volume.max=64"]
        super().__init__([program, "server", *flags], folder, s3_environment(ports[0]))
        self._port = ports[0]

    def client(self):
        options = {"key": KEY, "secret": SECRET, "endpoint_url": self.environment["AWS_ENDPOINT_URL"]}
        return fsspec.filesystem("s3", use_listings_cache=False, **options)

    def _probe(self):
        socket.create_connection(("127.0.0.1", self._port)).close()
        self.client().makedirs("bucket", exist_ok=True)
        self.client().pipe_file("bucket/ready", b"yes")


class MLflowServer(Server):
    """A tracking server of MLflow. `program` is the `mlflow` command of a full MLflow."""

    def __init__(self, program, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (port,) = free_ports(1)
        flags = [
            "--host=127.0.0.1",
            f"--port={port}",
            "--workers=1",
            "--backend-store-uri=sqlite:///mlflow.db",
        ]
        environment = {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        super().__init__([program, "server", *flags], folder, environment)

    def _probe(self):
        urllib.request.urlopen(f"{self.environment['MLFLOW_TRACKING_URI']}/health", timeout=5).close()
