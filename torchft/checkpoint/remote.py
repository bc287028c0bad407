"""A run's copy in an fsspec store, laid out as the run directory is. Every call may block or fail."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.callbacks import Callback
from fsspec.implementations.local import LocalFileSystem

from torchft.atomic_write import staged_path
from torchft.checkpoint import store
from torchft.checkpoint.manifest import MANIFEST, DamagedCheckpointError, damage_error, parse_manifest
from torchft.checkpoint.store import Checkpoint
from torchft.errors import ConfigError
from torchft.permissions import make_private
from torchft.run_dir import EXPORT_RECORD, MIRROR_ID, OWN_NAMES
from torchft.urls import credentials_in, describe_error, without_credentials

EVAL_FILE = re.compile(r"evals/step-([0-9]+)\.jsonl")

# These have no folders, and show a file only once it is whole.
_OBJECT_STORES = {"s3", "gs", "abfs"}
# What an upload, whole or cut short, leaves in a checkpoint's folder. Anything else there is the user's.
_CHECKPOINT_FILE = re.compile(r"__[0-9_]+\.distcp|\.metadata|tensors\.json|\.?manifest\.json(\.new)?")


def check_url(url: str, run_dir: Path) -> None:
    """Refuse a mirror's URL that can never work, without connecting."""
    if "://" not in url and ":/" in url:
        raise ConfigError("checkpoint.mirror lacks a slash: a URL begins like s3://")
    name = without_credentials(url)
    address, _ = _split_login(url)
    try:
        # Of chained URLs, as in simplecache::s3://bucket/run, the last is the store.
        root = fsspec.core.strip_protocol(address.rpartition("::")[2])
    except (ImportError, ValueError) as error:
        raise ConfigError(f"checkpoint.mirror {name} cannot be used: {describe_error(error, url)}") from None
    is_local = fsspec.core.split_protocol(url)[0] in (None, "file", "local")
    login = credentials_in(url)
    if "?" in root or (login and login in root):  # they would become part of its files' names
        raise ConfigError(
            f"checkpoint.mirror {name}: this store takes no query or such credentials in its URL. "
            "Give them in its own environment variables"
        )
    if not is_local and re.search(r"[*[]", root):  # a deletion would take it for a pattern
        raise ConfigError(f"checkpoint.mirror {name} has * or [ in its path: choose another name")
    if is_local and Path(root).resolve().is_relative_to(run_dir.resolve()):
        raise ConfigError("checkpoint.mirror is inside run.dir: choose a place on another disk")


def _split_login(url: str) -> tuple[str, dict[str, Any]]:
    """Return the URL to give fsspec, and the options to give with it.

    An S3 URL's login moves into the options, since s3fs does not read it from the URL as other stores do.
    """
    login = credentials_in(url)
    if "s3://" not in url or not login:
        return url, {}
    key, _, secret = login.partition(":")
    return url.replace(f"{login}@", ""), {"s3": {"key": unquote(key), "secret": unquote(secret)}}


class RemoteRun:
    """A connection to the store at `url`, with a listing of the run that it holds.

    Making one connects and lists the store. The listing then follows this object's own changes, and nobody
    else's. Names are paths within the run, such as "evals/step-000010.jsonl". `on_progress` is called with
    each request, and as bytes move.
    """

    def __init__(self, url: str, on_progress: Callable[[], None]) -> None:
        url, options = _split_login(url)
        # Past fsspec's cache, so that a lost connection is made anew.
        self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True, **options)
        self._root = root.rstrip("/")
        self._on_progress = on_progress
        self._callback = Callback(hooks={"progress": lambda *_, **__: on_progress()})
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        self._has_folders = _OBJECT_STORES.isdisjoint(protocols)

        self.files: dict[str, int] = {}  # the size of each, by its path within the store
        self.undeleted: list[str] = []  # the files that the store would not delete
        names = self._list("")
        if not names and not self._has_folders:
            with suppress(PermissionError):  # the credentials may cover only a prefix
                self._fs.ls(self._root.partition("/")[0])  # a missing bucket is not an empty one
        self.id = self.read_id()
        members = {folder: self._list(folder) for folder in ("checkpoints", "evals", "export")}
        self.is_empty = not any(members.values()) and self.files.keys().isdisjoint(OWN_NAMES)
        self.checkpoints: dict[str, Checkpoint] = {}  # by folder name; their paths are within the store
        self.damaged: dict[str, str] = {}  # the reason for each
        # Every checkpoint's folder, also one whose upload never got as far as the manifest.
        self._folders = {
            name
            for name in members["checkpoints"]
            if store.FOLDER_NAME.fullmatch(name.removeprefix(store.REPLACED))
        }
        for name in self._folders:
            self._read_checkpoint(name)

    def read_id(self) -> str | None:
        """Read the id of the run that the store holds now, or None if it has none."""
        return (self._read(MIRROR_ID) or b"").decode(errors="replace").strip() or None

    def read_json(self, name: str | Path) -> dict[str, Any]:
        """Read a JSON file of the store. The result is empty if the file is missing or damaged."""
        with suppress(ValueError):
            return json.loads(self._read(name) or b"{}")
        return {}

    def resumable(self) -> list[Checkpoint]:
        """The store's checkpoints that a run can resume from, newest first."""
        found = (each for each in self.checkpoints.values() if each.summary.resumable)
        return sorted(found, key=lambda each: (each.step, each.path.name), reverse=True)

    def evaluations(self) -> dict[str, int]:
        """The step of each evaluation's file in the store, by the file's path within the store."""
        matches = (EVAL_FILE.fullmatch(name) for name in self.files)
        return {match[0]: int(match[1]) for match in matches if match}

    def knows(self, local: Checkpoint) -> bool:
        """Whether the store has this checkpoint's manifest, whatever has become of its other files."""
        ours = self.checkpoints.get(local.path.name)
        return ours is not None and ours.manifest == local.manifest

    def has(self, local: Checkpoint) -> bool:
        """Whether the store has this checkpoint, with each file at its full size."""
        return self.knows(local) and not self._outdated(local, local.path.name)

    def get_files(self, names: Iterable[str | Path], folder: Path) -> None:
        """Download these files to the same paths within the local `folder`."""
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(self._path(name), str(folder / name), callback=self._callback)
            self._on_progress()

    def get_checkpoint(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Download one of the store's checkpoints to the same path within the local `folder`."""
        for file in [*checkpoint.manifest.files, MANIFEST]:
            try:
                self.get_files([checkpoint.path / file], folder)
            except FileNotFoundError:
                raise damage_error(checkpoint.path / file, "is missing") from None

    def put_file(self, file: Path, name: str | Path, *, private: bool = False) -> None:
        """Upload `file` as `name`, so that the store never shows it half written.

        In a local folder, a `private` file is closed to other users. Other stores have rules of their own.
        """
        if self._has_folders:
            staged = staged_path(Path(name))
            if private and isinstance(self._fs, LocalFileSystem):
                target = Path(self._path(staged))
                target.parent.mkdir(exist_ok=True)
                make_private(target)
            self._put(file, staged)
            self._fs.mv(self._path(staged), self._path(name))
            self.files[str(name)] = self.files.pop(str(staged))
        else:
            self._put(file, name)

    def put_checkpoint(self, local: Checkpoint, prefix: str = "") -> None:
        """Upload the files of a checkpoint that the store lacks, with `prefix` before its folder's name.

        The manifest goes last, and only a folder that has one counts as a checkpoint.
        """
        name = prefix + local.path.name
        folder = Path("checkpoints", name)
        changed = self._outdated(local, name)
        if changed and name in self._folders and not self.knows(local):
            # The store has another save of this step, which stops counting before its files are overwritten.
            is_the_only_one = self.resumable() == [self.checkpoints.get(name)]
            if is_the_only_one and not prefix:
                self.put_checkpoint(local, store.REPLACED)  # a spare, so that the store is never without one
            self._remove(folder, [MANIFEST])
        self._folders.add(name)
        for file in changed:
            self._put(local.path / file, folder / file)
        self.put_file(local.path / MANIFEST, folder / MANIFEST)
        self.checkpoints[name] = Checkpoint(folder, local.manifest)

    def put_export(self, folder: Path) -> None:
        """Upload the local export in `folder`, in place of the store's. Files that no export wrote stay.

        The export's record, which lists its files, goes last and marks it as whole.
        """
        record = folder / EXPORT_RECORD
        earlier = self.read_json(Path("export", EXPORT_RECORD))
        files = [file for file in folder.iterdir() if file.is_file() and file != record]
        if record.exists() and earlier == json.loads(record.read_bytes()):
            # The store has this export already, so only files that it has lost or cut short go again.
            files = [file for file in files if self.files.get(f"export/{file.name}") != file.stat().st_size]
            self._back_up_edits(folder, {file.name for file in files}, earlier)
        else:
            self._back_up_edits(folder, {*(file.name for file in files), *earlier.get("files", [])}, earlier)
            self._remove("export", [EXPORT_RECORD])
            self._remove("export", earlier.get("files", []))
        for file in files:
            self._put(file, Path("export", file.name))
        if files and record.exists():
            self.put_file(record, Path("export", EXPORT_RECORD))

    def rewind(self, step: int, damaged: Iterable[str]) -> None:
        """Delete what a resume from `step` will make again, and the `damaged` checkpoints."""
        later = [each.summary for each in self.checkpoints.values() if each.step > step]
        self._drop([*damaged, *(each.name for each in later if not each.resumable)])
        later_files = [name for name, eval_step in self.evaluations().items() if eval_step > step]
        self._remove("evals", [PurePosixPath(name).name for name in later_files])

    def prune(self, keep: int) -> None:
        """Delete checkpoints by the rule of the local folder, and what interrupted uploads have left."""
        committed = {name for name in self.checkpoints if store.FOLDER_NAME.fullmatch(name)}
        self._drop(self._folders - committed)
        summaries = [checkpoint.summary for checkpoint in self.checkpoints.values()]
        self._drop(summary.name for summary in store.superfluous(summaries, keep))

    def _read_checkpoint(self, name: str) -> None:
        """Add the store's folder `name` to `checkpoints` or to `damaged`, unless it has no manifest."""
        folder = Path("checkpoints", name)
        self._list(folder)
        content = self._read(folder / MANIFEST)
        if content is None:
            return
        try:
            self.checkpoints[name] = Checkpoint(folder, parse_manifest(content, folder))
        except DamagedCheckpointError as error:
            self.damaged[name] = str(error)

    def _back_up_edits(self, folder: Path, names: set[str], record: dict[str, Any]) -> None:
        """Copy to NAME.bak those of `names` in the store's export/ that somebody has changed there.

        `folder` is the local export, and `record` the store's. Weights are too large to be read back.
        """
        for name in sorted(names):
            if name.endswith((".safetensors", ".gguf")) or f"export/{name}" not in self.files:
                continue
            content = self._read(f"export/{name}") or b""
            if hashlib.sha256(content).hexdigest() == record.get("sha256", {}).get(name):
                continue
            # An upload that was cut short has left the start of the local file.
            if (folder / name).is_file() and (folder / name).read_bytes().startswith(content):
                continue
            spare = f"{name}.bak"
            numbers = itertools.count(2)
            while f"export/{spare}" in self.files or (folder / spare).exists():
                spare = f"{name}.bak{next(numbers)}"
            self._fs.pipe_file(self._path(f"export/{spare}"), content)
            self.files[f"export/{spare}"] = len(content)

    def _outdated(self, local: Checkpoint, name: str) -> list[str]:
        """The files of `local` that the store's folder `name` lacks, or has cut short or outdated."""
        earlier = self.checkpoints[name].manifest.files if name in self.checkpoints else {}
        return [
            file
            for file, entry in local.manifest.files.items()
            if earlier.get(file) != entry or self.files.get(f"checkpoints/{name}/{file}") != entry.size
        ]

    def _drop(self, names: Iterable[str]) -> None:
        """Delete these checkpoints, each with its manifest first. A user's own files in them stay."""
        for name in self._folders.intersection(names):
            folder = Path("checkpoints", name)
            self._remove(folder, [MANIFEST])
            self._remove(folder, filter(_CHECKPOINT_FILE.fullmatch, self._list(folder)))
            if self._has_folders:
                with suppress(OSError):  # it stays if it holds anything else
                    self._fs.rmdir(self._path(folder))
            self._folders.remove(name)
            self.checkpoints.pop(name, None)

    def _path(self, name: str | Path) -> str:
        return f"{self._root}/{name}"

    def _list(self, folder: str | Path) -> set[str]:
        """List the names in `folder`, and record in `files` the sizes of those that are files."""
        self._on_progress()
        self._fs.invalidate_cache()
        try:
            entries = self._fs.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return set()
        # An S3 console marks a folder with an empty object, which is listed as a member of that folder.
        itself = self._path(folder).strip("/")
        members = {PurePosixPath(x["name"]).name: x for x in entries if x["name"].strip("/") != itself}
        for name, entry in members.items():
            if entry["type"] != "directory":
                self.files[str(PurePosixPath(folder, name))] = entry["size"]
        return set(members)

    def _read(self, name: str | Path) -> bytes | None:
        """The content of a file in the store, or None if there is no such file."""
        self._on_progress()
        with suppress(FileNotFoundError):
            return self._fs.cat_file(self._path(name))
        return None

    def _put(self, file: Path, name: str | Path) -> None:
        """Upload `file` straight to `name`, and record it in `files`."""
        self._on_progress()  # not every store calls back
        if self._has_folders:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        size = file.stat().st_size
        self._fs.put_file(str(file), self._path(name), callback=self._callback)
        self.files[str(name)] = size

    def _remove(self, folder: str | Path, names: Iterable[str]) -> None:
        """Delete these files of `folder`, and record in `undeleted` any that are still there afterwards.

        The folder is listed again for that, because s3fs does not report a refusal to delete.
        """
        present = [name for name in names if f"{folder}/{name}" in self.files]
        if not present:
            return
        self._on_progress()
        with suppress(FileNotFoundError, PermissionError):
            self._fs.rm([self._path(f"{folder}/{name}") for name in present])
        for name in present:
            del self.files[f"{folder}/{name}"]
        self.undeleted += [f"{folder}/{name}" for name in sorted(self._list(folder).intersection(present))]
