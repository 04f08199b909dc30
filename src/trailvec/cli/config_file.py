"""The settings files that `init` and `tune` write, which are private and hold no credentials."""

from dataclasses import dataclass
from pathlib import Path

import tomli_w

from trailvec.settings import SETTINGS_GROUPS, Settings
from trailvec.utils.databases import is_database_url
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.redaction import contains_credentials, remove_database_password

_PER_RUN_SETTINGS = {"evaluate", "cutoff", "promote"}
"""Left out of a tuned settings file. With a fixed `cutoff`, no later run would learn from new events."""


@dataclass(frozen=True)
class OmittedSettings:
    """The names of the settings that the file does not hold as they were given."""

    passwords: list[str]
    """Written without the password of a database URL, which the driver can read from elsewhere."""
    settings: list[str]
    """Not written: without its credentials, such a URL can name another resource."""

    def describe_omissions(self) -> list[str]:
        """Return a sentence, with the remedy, for each kind of omission."""
        sentences = []
        if self.passwords:
            sentences.append(
                f"The database password in {', '.join(self.passwords)} is not in the file. "
                "For PostgreSQL, set PGPASSWORD or use ~/.pgpass."
            )
        if self.settings:
            flags = ", ".join(
                "LOG" if name == "log" else f"--{name.replace('_', '-')}" for name in self.settings
            )
            sentences.append(
                f"These settings hold credentials and are not in the file: {', '.join(self.settings)}. "
                f"Pass {flags} to each command, or add them to the file yourself."
            )
        return sentences


def write_config_file(path: Path, settings: Settings) -> OmittedSettings:
    """Write every setting with its description to `path`, and return what was left out of `settings`."""
    explicit_values, omissions = _remove_credentials(settings)
    values = settings.model_dump(mode="json") | dict.fromkeys(omissions.settings) | explicit_values
    lines = ["# Settings for trailvec. A flag overrides this file."]
    for group in SETTINGS_GROUPS:
        lines += ["", f"# ---- {group.__doc__} ----"]
        for name, field in group.model_fields.items():
            lines += ["", *_format_comment(field.description or "")]
            if values[name] is None:
                lines.append(f"# {name} =")
            elif name in explicit_values:
                lines.append(_format_entry(name, values[name]))
            else:
                lines += _format_comment(_format_entry(name, values[name]))
    _write_private_lines(path, lines)
    return omissions


def write_tuned_file(path: Path, settings: Settings) -> OmittedSettings:
    """Write the explicit `settings` that apply to later runs to `path`, and return what was left out."""
    explicit_values, omissions = _remove_credentials(settings)
    entries = [
        _format_entry(name, value) for name, value in explicit_values.items() if name not in _PER_RUN_SETTINGS
    ]
    _write_private_lines(path, ["# Written by trailvec tune.", *entries])
    return omissions


def _remove_credentials(settings: Settings) -> tuple[dict[str, object], OmittedSettings]:
    """Return the JSON values of the explicit settings without their credentials, and what was removed."""
    values = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    public_values: dict[str, object] = {}
    omissions = OmittedSettings([], [])
    for name, value in sorted(values.items()):
        entries = value if isinstance(value, list) else [value]
        public_entries = [
            remove_database_password(entry) if is_database_url(entry) else entry for entry in entries
        ]
        # Any part of a webhook URL can be its secret.
        if name == "notify" or any(contains_credentials(str(entry)) for entry in public_entries):
            omissions.settings.append(name)
            continue
        if public_entries != entries:
            omissions.passwords.append(name)
        public_values[name] = public_entries if isinstance(value, list) else public_entries[0]
    return public_values, omissions


def _write_private_lines(path: Path, lines: list[str]) -> None:
    with write_atomically(path, private=True) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _format_comment(text: str) -> list[str]:
    return [f"# {line}" for line in text.splitlines()]


def _format_entry(name: str, value: object) -> str:
    if isinstance(value, dict):  # Inline, since a [table] would include every key below it.
        return f"{name} = {{{', '.join(_format_entry(*pair) for pair in value.items())}}}"
    return tomli_w.dumps({name: value}).strip()
