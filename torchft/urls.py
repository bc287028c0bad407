"""Finds the credentials in a URL, so that they reach no file, log or message."""

import re
from urllib.parse import unquote

# A URL in a message. One that has been taken for a path has lost a slash.
_URL = re.compile(r"(?P<scheme>\b\w{2,16}:)(?P<slashes>//?)(?P<rest>\S+)")
_QUERY = re.compile(r"\?[\w.%-]+=[^'\"]*[^'\".,:)]")  # without the punctuation around a URL

# Not urllib.parse: it ends the login at the first / or ?, and AWS's secret keys contain slashes, which people
# paste unquoted. The rest of the key would then be shown as the path.
_USER_AND_PASSWORD = re.compile(r"://([^/:]*:.*)@")
# In other schemes a name alone is part of the address, as in abfs://container@account.
_TOKEN = re.compile(r"(?:https?|s3)://([^/]*)@")


def credentials_in(url: str) -> str:
    """The "user:password" or the token that stands before the host in `url`, or "" if there is none."""
    match = _USER_AND_PASSWORD.search(url) or _TOKEN.search(url)
    return match[1] if match else ""


def without_credentials(url: str) -> str:
    """`url` without its login, and without its query, which may hold a token. A local path is unchanged."""
    if "://" not in url:
        return url
    without_login = url.replace(f"://{credentials_in(url)}@", "://")
    return without_login.partition("?")[0]


def hide_credentials(text: str) -> str:
    """A message without the login and the query of any URL that it quotes."""

    def hide(url: re.Match[str]) -> str:
        login = credentials_in(f"{url['scheme']}//{url['rest']}")
        return url["scheme"] + url["slashes"] + _QUERY.sub("", url["rest"].removeprefix(f"{login}@"))

    return _URL.sub(hide, text)


def describe_error(error: BaseException, url: str) -> str:
    """The first line of an error from a request to `url`, with *** for each secret of that URL.

    A client's message may quote the password alone, where `hide_credentials` would not recognize it.
    """
    text = str(error).strip() or type(error).__name__
    login = credentials_in(url)
    password = login.partition(":")[2]
    query = url.replace(login, "", 1).partition("?")[2]
    for secret in (login, password, query):
        if secret:
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text.partition("\n")[0].rstrip(".")
