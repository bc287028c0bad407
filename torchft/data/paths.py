"""From a path, a glob or an hf://datasets/ address to files on this machine."""

import glob
import re
from pathlib import Path

from torchft.errors import DataError

_HUB_PATH = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<pattern>.+)")


def find_files(entry: str) -> list[Path]:
    """The files of one entry of data.train or data.eval, sorted by name."""
    if "://" in entry:
        folder, pattern = _download(entry)
        return _matching(entry, f"{glob.escape(folder)}/{pattern}")
    if Path(entry).is_dir():
        raise DataError(f"{entry} is a folder: name the files in it, as in {Path(entry) / '*.jsonl'}")
    return [Path(entry)] if Path(entry).is_file() else _matching(entry, entry)


def _matching(entry: str, pattern: str) -> list[Path]:
    files = [Path(name) for name in sorted(glob.glob(pattern, recursive=True)) if Path(name).is_file()]
    if not files:
        raise DataError(f"there is no data file {entry}: check the path")
    return files


def _download(entry: str) -> tuple[str, str]:
    address = _HUB_PATH.fullmatch(entry)
    if address is None:
        raise DataError(
            f"cannot read {entry}: an address must be hf://datasets/OWNER/NAME[@REVISION]/FILES, "
            "where FILES is a path or a glob"
        )
    from urllib.parse import unquote

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"disable": True})

    pattern = address["pattern"]
    try:
        folder = snapshot_download(
            address["name"],
            repo_type="dataset",
            revision=address["revision"] and unquote(address["revision"]),
            allow_patterns=pattern.replace("**/", "*"),  # the hub's * also matches a slash
            tqdm_class=Silent,
        )
    except Exception as error:  # the hub's, its HTTP client's and the disk's errors share no base
        raise DataError(
            f"cannot download {entry}: {str(error).strip().splitlines()[0]}\nCheck the name and the "
            "connection; for a private or gated dataset, run `hf auth login`"
        ) from None
    return folder, pattern
