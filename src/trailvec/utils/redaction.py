"""Removal of credentials and SQL from text that is stored or printed."""

import hashlib
import re
from typing import Any

lazy from pydantic import BaseModel

lazy from trailvec.utils.databases import is_database_url, split_table_fragment

SQL_SETTINGS = ("where", "query")
REDACTED_SQL_PREFIX = "withheld-"
# A password may contain / or @. Text after host:80/ is a path, except in a database URL.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]*:(?!\d+/)(?:(?!\?\w+=)\S)*|[^/\s?]*)@")
_DATABASE_LOGIN = re.compile(r"(?s)(?<=://)(?:(?!\?\w+=).)*@")
_URL_QUERY = re.compile(r"(://[^\s?'\"]+\?)[^\s'\"]*=[^\s'\"#]*")
_DATABASE_PASSWORD = re.compile(r"(?s)(?P<user>://[^:/]*):(?:(?!\?\w+=).)*@")
_CREDENTIAL_PARAMETER = re.compile(
    r"(?i)[\w.-]*(?:password|passwd|pwd|token|secret|signature|credential|(?:api|access|account|private)[_-]?key)="
    r"|(?<=[?&])(?:sig|key|auth|code|pass)="
)
_HTTP_LOGIN = re.compile(r"(?i)https?://[^/\s?]*@")


def redact_urls(value: Any) -> Any:
    """Return a copy of a JSON value in which the credentials and query string of every URL are ***."""
    if isinstance(value, dict):
        return {key: redact_urls(element) for key, element in value.items()}
    if isinstance(value, list):
        return [redact_urls(element) for element in value]
    if not isinstance(value, str):
        return value
    return _URL_QUERY.sub(r"\1***", _get_login_pattern(value).sub("***@", value))


def contains_credentials(text: str) -> bool:
    """Return whether a URL in text has a password, token or signature, or text has a connection password.

    A bare user name is a credential only over HTTP, where it is commonly a token.
    """
    if any(":" in login for login in _get_login_pattern(text).findall(text)) or _HTTP_LOGIN.search(text):
        return True
    return bool(_CREDENTIAL_PARAMETER.search(text) if "://" in text else re.search(r"(?i)\bpassword=", text))


def remove_database_password(url: str) -> str:
    """Return a database URL without its passwords, and with its user, other parameters and #table."""
    address, _ = split_table_fragment(url)
    table_suffix = url.removeprefix(address)
    location, _, query = _DATABASE_PASSWORD.sub(r"\g<user>@", address).partition("?")
    parameters = [parameter for parameter in query.split("&") if not _CREDENTIAL_PARAMETER.match(parameter)]
    return f"{location}?{'&'.join(parameters)}".removesuffix("?") + table_suffix


def _get_login_pattern(text: str) -> re.Pattern[str]:
    return _DATABASE_LOGIN if is_database_url(text) and not text.startswith("sqlite") else _LOGIN


def redact_settings(settings: BaseModel) -> dict[str, Any]:
    """Return every setting as a JSON value that is safe to store: no credentials, webhook URL or SQL."""
    values: dict[str, Any] = redact_urls(settings.model_dump(mode="json"))
    # Any part of a webhook's URL may be its secret.
    values["notify"] = values["notify"] and "https://***"
    for name in SQL_SETTINGS:
        if sql := getattr(settings, name):
            values[name] = redact_sql(sql)
    return values


def redact_sql(sql: str) -> str:
    """Return a 16-bit fingerprint of sql: enough to detect a change, too short to confirm a guess."""
    return REDACTED_SQL_PREFIX + hashlib.sha256(sql.encode(errors="replace")).hexdigest()[:4]
