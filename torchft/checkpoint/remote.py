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
    """Refuse what can never work, without connecting."""
    if "://" not in url and ":/" in url:
        raise ConfigError("checkpoint.mirror lacks a slash: a URL begins like s3://")
    name, (address, _) = without_credentials(url), _split_login(url)
    try:
        root = fsspec.core.strip_protocol(address.rpartition("::")[2])
    except (ImportError, ValueError) as error:
        raise ConfigError(f"checkpoint.mirror {name} cannot be used: {describe_error(error, url)}") from None
    is_local = fsspec.core.split_protocol(url)[0] in (None, "file", "local")
    if "?" in root or ((login := credentials_in(url)) and login in root):  # they would name its files
        raise ConfigError(
            f"checkpoint.mirror {name}: this store takes no query or such credentials in its URL. "
            "Give them in its own environment variables"
        )
    if not is_local and re.search(r"[*[]", root):  # a deletion would take it for a pattern
        raise ConfigError(f"checkpoint.mirror {name} has * or [ in its path: choose another name")
    if is_local and Path(root).resolve().is_relative_to(run_dir.resolve()):
        raise ConfigError("checkpoint.mirror is inside run.dir: choose a place on another disk")


def _split_login(url: str) -> tuple[str, dict[str, Any]]:
    """s3fs does not read credentials from a URL, as other stores do."""
    if "s3://" not in url or not (login := credentials_in(url)):
        return url, {}
    key, _, secret = login.partition(":")
    return url.replace(f"{login}@", ""), {"s3": {"key": unquote(key), "secret": unquote(secret)}}


class RemoteRun:
    """Making one connects, and reads what the store holds. `on_progress` is called as bytes move."""

    def __init__(self, url: str, on_progress: Callable[[], None]) -> None:
        url, options = _split_login(url)
        # Past fsspec's cache, so that a lost connection is made anew.
        self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True, **options)
        self._root, self._on_progress = root.rstrip("/"), on_progress
        self._callback = Callback(hooks={"progress": lambda *_, **__: on_progress()})
        protocols = self._fs.protocol
        self._has_folders = _OBJECT_STORES.isdisjoint(
            [protocols] if isinstance(protocols, str) else protocols
        )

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
        self._folders = {
            name
            for name in members["checkpoints"]
            if store.FOLDER_NAME.fullmatch(name.removeprefix(store.REPLACED))
        }
        for name in self._folders:
            self._list(folder := Path("checkpoints", name))
            try:
                if (content := self._read(folder / MANIFEST)) is not None:
                    self.checkpoints[name] = Checkpoint(folder, parse_manifest(content, folder))
            except DamagedCheckpointError as error:
                self.damaged[name] = str(error)

    def read_id(self) -> str | None:
        return (self._read(MIRROR_ID) or b"").decode(errors="replace").strip() or None

    def read_json(self, name: str | Path) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        with suppress(ValueError):
            return json.loads(self._read(name) or b"{}")
        return {}

    def resumable(self) -> list[Checkpoint]:
        """Newest first."""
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
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(self._path(name), str(folder / name), callback=self._callback)
            self._on_progress()

    def get_checkpoint(self, checkpoint: Checkpoint, folder: Path) -> None:
        for file in [*checkpoint.manifest.files, MANIFEST]:
            try:
                self.get_files([checkpoint.path / file], folder)
            except FileNotFoundError:
                raise damage_error(checkpoint.path / file, "is missing") from None

    def put_file(self, file: Path, name: str | Path, *, private: bool = False) -> None:
        """In one step, also where a store shows a file that is half written.

        In a local folder, a `private` file is closed to other users. Other stores have rules of their own.
        """
        if self._has_folders:
            staged = staged_path(Path(name))
            if private and isinstance(self._fs, LocalFileSystem):
                (target := Path(self._path(staged))).parent.mkdir(exist_ok=True)
                make_private(target)
            self._put(file, staged)
            self._fs.mv(self._path(staged), self._path(name))
            self.files[str(name)] = self.files.pop(str(staged))
        else:
            self._put(file, name)

    def put_checkpoint(self, local: Checkpoint, prefix: str = "") -> None:
        """The manifest goes last, and only a folder that has one counts."""
        name = prefix + local.path.name
        folder, changed = Path("checkpoints", name), self._outdated(local, name)
        if changed and name in self._folders and not self.knows(local):
            if self.resumable() == [self.checkpoints.get(name)] and not prefix:
                self.put_checkpoint(local, store.REPLACED)  # never leave the store without one
            self._remove(folder, [MANIFEST])
        self._folders.add(name)
        for file in changed:
            self._put(local.path / file, folder / file)
        self.put_file(local.path / MANIFEST, folder / MANIFEST)
        self.checkpoints[name] = Checkpoint(folder, local.manifest)

    def put_export(self, folder: Path) -> None:
        """Its record goes last, and marks it as whole. What no export wrote is kept."""
        record, earlier = folder / EXPORT_RECORD, self.read_json(Path("export", EXPORT_RECORD))
        files = [file for file in folder.iterdir() if file.is_file() and file != record]
        if record.exists() and earlier == json.loads(record.read_bytes()):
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
        """Drop what a resume from `step` will make again, and the checkpoints that it passed over."""
        later = [each.summary for each in self.checkpoints.values() if each.step > step]
        self._drop([*damaged, *(each.name for each in later if not each.resumable)])
        later_files = [name for name, eval_step in self.evaluations().items() if eval_step > step]
        self._remove("evals", [PurePosixPath(name).name for name in later_files])

    def prune(self, keep: int) -> None:
        """By the rule of the local folder. What interrupted uploads have left goes too."""
        self._drop(self._folders - {name for name in self.checkpoints if store.FOLDER_NAME.fullmatch(name)})
        self._drop(x.name for x in store.superfluous((x.summary for x in self.checkpoints.values()), keep))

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
            spares = (f"{name}.bak{count if count > 1 else ''}" for count in itertools.count(1))
            spare = next(x for x in spares if f"export/{x}" not in self.files and not (folder / x).exists())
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
        for name in self._folders.intersection(names):
            self._remove(folder := Path("checkpoints", name), [MANIFEST])
            self._remove(folder, filter(_CHECKPOINT_FILE.fullmatch, self._list(folder)))
            if self._has_folders:
                with suppress(OSError):  # it stays if it holds anything else
                    self._fs.rmdir(self._path(folder))
            self._folders.remove(name)
            self.checkpoints.pop(name, None)

    def _path(self, name: str | Path) -> str:
        return f"{self._root}/{name}"

    def _list(self, folder: str | Path) -> set[str]:
        """The names in `folder`. It notes the sizes of those that are files."""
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
        self._on_progress()
        with suppress(FileNotFoundError):
            return self._fs.cat_file(self._path(name))
        return None

    def _put(self, file: Path, name: str | Path) -> None:
        self._on_progress()  # not every store calls back
        if self._has_folders:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        size = file.stat().st_size
        self._fs.put_file(str(file), self._path(name), callback=self._callback)
        self.files[str(name)] = size

    def _remove(self, folder: str | Path, names: Iterable[str]) -> None:
        """Delete those of the files that exist, and look again: s3fs does not report a refusal to delete."""
        present = [name for name in names if f"{folder}/{name}" in self.files]
        if not present:
            return
        self._on_progress()
        with suppress(FileNotFoundError, PermissionError):
            self._fs.rm([self._path(f"{folder}/{name}") for name in present])
        for name in present:
            del self.files[f"{folder}/{name}"]
        self.undeleted += [f"{folder}/{name}" for name in sorted(self._list(folder).intersection(present))]
