"""Remote addresses: their credentials reach no file or log, and a silent hub holds nothing up."""

import glob
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

logger = logging.getLogger(__name__)

# A URL in a message. One that has been taken for a path has lost a slash.
_URL = re.compile(r"(?P<scheme>\b\w{2,16}:)(?P<slashes>//?)(?P<rest>\S+)")
_QUERY = re.compile(r"\?[\w.%-]+=[^'\"]*[^'\".,:)]")  # without the punctuation around a URL


def credentials_in(url: str) -> str:
    """Its "user:password" or its token, or nothing. A secret key may itself contain / and @."""
    # Elsewhere a name alone is part of the address, as in abfs://container@account.
    match = re.search(r"://([^/:]*:.*)@", url) or re.search(r"(?:https?|s3)://([^/]*)@", url)
    return match[1] if match else ""


def without_credentials(url: str) -> str:
    """A query goes too, since it may hold a token."""
    return url.replace(f"://{credentials_in(url)}@", "://").partition("?")[0] if "://" in url else url


def hide_credentials(text: str) -> str:
    """A message without the login and the query of any URL that it quotes."""

    def hide(url: re.Match[str]) -> str:
        login = credentials_in(f"{url['scheme']}//{url['rest']}")
        return url["scheme"] + url["slashes"] + _QUERY.sub("", url["rest"].removeprefix(f"{login}@"))

    return _URL.sub(hide, text)


def describe_error(error: Exception, url: str) -> str:
    """One line. A client's own message may quote `url`, or a part of it."""
    text, login = str(error).strip() or type(error).__name__, credentials_in(url)
    query = url.replace(login, "", 1).partition("?")[2]
    for secret in filter(None, [login, login.partition(":")[2], query]):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text.partition("\n")[0].rstrip(".")


def hub_snapshot(
    kind: Literal["model", "dataset"],
    name: str,
    revision: str | None,
    globs: Sequence[str],
    *,
    optional: Sequence[str] = (),
    progress: bool = False,
) -> Path:
    """The folder of the matching files. If the hub fails, a cache with all but `optional` serves."""
    # Imported here: it takes a while, and a local path does not need it.
    from huggingface_hub import HfApi, constants, errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": not progress})

    patterns = [each.replace("**/", "*") for each in globs]  # the hub's * also matches a slash
    snapshot = partial(
        snapshot_download, name, repo_type=kind, revision=revision, allow_patterns=patterns, tqdm_class=Bar
    )
    # The hub logs a warning for every anonymous download. Real failures are raised.
    hub_logger = logging.getLogger("huggingface_hub")
    level = hub_logger.level
    hub_logger.setLevel(logging.ERROR)
    try:
        # snapshot_download's own first request has no time limit.
        HfApi().repo_info(name, repo_type=kind, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(str(snapshot()))
    except (errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception as error:
        with suppress(FileNotFoundError):
            folder = Path(str(snapshot(local_files_only=True, ignore_patterns=list(optional))))
            if any(glob.glob(each, root_dir=folder, recursive=True) for each in globs):
                if not constants.HF_HUB_OFFLINE:
                    logger.warning(f"using the cached {name}, since the hub failed: {hub_failure(error)}")
                return folder
        raise
    finally:
        hub_logger.setLevel(level)


def hub_failure(error: Exception) -> str:
    """One line. The hub's client wraps the cause in advice of its own."""
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return hide_credentials(cause) or type(error).__name__
