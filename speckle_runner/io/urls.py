"""URLs as inputs: their form as a `Path`, and the removal of their credentials from any text."""

import re
from pathlib import Path

RETRY_COUNT, RETRY_DELAY_SECONDS = 3, 0.5
"""The delay roughly doubles with each retry."""
TIMEOUT_SECONDS = 30
"""For connecting, and for a transfer that has stalled."""
# The second alternative is a password with an unescaped slash or question mark. A port is none.
USER_PATTERN = re.compile(
    r"""(?i)(\b(?:https?|ftps?|s3|gs|az|oss):/+)"""
    r"""(?:[^/\s?]*|[^/\s?:@\[]*:(?!\d+[/?])[^\s'"@]*)@"""
)
QUERY_PATTERN = re.compile(
    r"""(?i)((?:\b(?:https?|ftps?|s3|gs|az|oss):/|/vsi\w+)[^\s?'"]*)\?[^\s'"]*[^\s'":,)]"""
)
ESCAPED_SLASH = "\N{DIVISION SLASH}"
"""Stands for a slash in a query, since a URL consists of ASCII characters."""


def redact_urls(text: str) -> str:
    """Remove the user name, the password and the query, which may be a signature, of each URL."""
    return QUERY_PATTERN.sub(r"\1", USER_PATTERN.sub(r"\1", text))


def wrap_url(url: str) -> Path:
    """Return `url` as a `Path`, which would otherwise collapse a double slash in a signature."""
    location, separator, query = url.partition("?")
    return Path(location + separator + query.replace("/", ESCAPED_SLASH))


def restore_url(path: Path) -> str:
    """Return the URL that `path` wraps, in which `Path` collapsed the scheme's double slash."""
    url = re.sub(r"(?i)\b(https?|ftps?|s3|gs|az|oss):/+", r"\1://", str(path), count=1)
    return url.replace(ESCAPED_SLASH, "/")
