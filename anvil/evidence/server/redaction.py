"""Redaction of text that has a secret's format, follows a secret's label, or looks random."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

REDACTED = "[redacted]"
MAX_LINE_CHARS = 16384  # A regex search holds the GIL until it ends, so its input is bounded.
_SECRET_NAME_PATTERN = r"""(?:pass(?:word|wd|phrase)|secret|token|credentials?
    |(?<![a-z])(?:pass|pwd|auth)
    |(?:api|access|private|account|master|license)[_-]?key|(?-i:_KEY)|key-data)
    (?:_key(?:_base)?)?"""
_SECRET_NAME = re.compile(_SECRET_NAME_PATTERN + "$", re.VERBOSE | re.I)
_ID_KEYS = ("id", "tool_call_id")  # These look random, but link a tool result to its call.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN[ A-Z]{0,30}PRIVATE KEY.*?(?:-----END[ A-Z]{1,50}-----|\Z)", re.S
)
_LINE_END = re.compile(r"(\n|\\[nrt])")  # Tool output is often JSON inside a string.
_SECRET_FORMATS = re.compile(
    r"""
    (?<![\w-])(?:sk|rk|pk|xox[a-z]|xapp|glpat|pypi|anvil)[-_][\w-]{16,}
    | (?<![\w-])(?:gh[opsur]|github_pat|hf|npm)_\w{20,}
    | (?<![\w-])(?:A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35})
    | (?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    | (?<![\w.+-])[\w.+-]{1,64}@[A-Za-z][\w-]{0,62}(?:\.[\w-]{1,63}){1,4}
    """,
    re.VERBOSE,
)
# Each group captures the label before a secret. The label is kept so that the text stays readable.
_LABELED_SECRET = re.compile(
    rf"""
    (://[^\s:/@]{{0,64}}:)(?!\d+/)[^\s"']{{1,256}}(?=@)
    | (\ (?:-u|--user)\ ["']?[^\s:]{{1,64}}:)[^\s"']{{4,}}
    | (\b(?:Bearer|Basic|Token)\ )(?=[\w.~+/-]{{0,64}}[\d=])[\w.~+/=-]{{8,}}
    | (\bCookie:\ )\w+=[^"']+
    | ({_SECRET_NAME_PATTERN}(?:\\?["']\]?|:\ \w{{1,16}})?\ {{0,24}}(?::=|=>|[:=])\ {{0,4}}\\?["'`]
        |(?-i:(?=[A-Z])){_SECRET_NAME_PATTERN}["'],\ ?["'])(?:[^"'`\\]|\\(?!["'])){{4,}}
    | (<\w{{0,32}}?{_SECRET_NAME_PATTERN}>)[^<]{{4,}}
    | (\ --[\w-]{{0,32}}?{_SECRET_NAME_PATTERN}\ (?!-)
        |{_SECRET_NAME_PATTERN}(?:=|:\ {{0,4}}|\ {{1,24}}=\ (?=\S{{0,64}}\d|\w+$)))
      (?![\w.]{{1,64}}[(\[](?:$|.{{0,80}}[)\]])|\w{{1,5}}[,):]+(?!\S))  # Not a call or a type.
      [^\s"']{{6,}}
    """,
    re.VERBOSE | re.I,
)
_LONG_TOKEN = re.compile(r"[\w+/-]{20,}=*", re.ASCII)
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{16,256}")
_CASE_SEGMENT = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def redact_secrets(value: Any, known_secrets: Iterable[str] = ()) -> Any:
    """Return a copy of the JSON `value` with the secrets in every string replaced by `REDACTED`.

    `known_secrets` are the gateway's configured secrets, which are matched literally.
    """
    if isinstance(value, list):
        return [redact_secrets(item, known_secrets) for item in value]
    if isinstance(value, dict):
        return {key: _redact_field(key, item, known_secrets) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    for secret in known_secrets:
        value = value.replace(secret, REDACTED)
    return "".join(map(_redact_line, _LINE_END.split(_PRIVATE_KEY.sub(REDACTED, value))))


def _redact_field(key: str, value: Any, known_secrets: Iterable[str]) -> Any:
    if isinstance(value, str):
        if key in _ID_KEYS and value.startswith(("call", "toolu")):
            return value
        if _SECRET_NAME.search(key):
            return REDACTED
        if key == "arguments":  # An engine rejects a replay whose arguments are not valid JSON.
            with suppress(ValueError, RecursionError):
                arguments = redact_secrets(json.loads(value), known_secrets)
                return json.dumps(arguments, ensure_ascii=False)
    return redact_secrets(value, known_secrets)


def _redact_line(text: str) -> str:
    if len(text) > MAX_LINE_CHARS:
        return REDACTED
    text = _LABELED_SECRET.sub(lambda match: match[match.lastindex or 0] + REDACTED, text)
    text = _SECRET_FORMATS.sub(REDACTED, text)
    return _LONG_TOKEN.sub(lambda match: REDACTED if _is_random_token(match[0]) else match[0], text)


def _is_random_token(token: str) -> bool:
    """Return whether `token` switches between digits and letter cases more often than names do.

    A run in a single case does not count, because hexadecimal strings are usually hashes.
    """
    return any(
        run not in (run.lower(), run.upper()) and len(_CASE_SEGMENT.findall(run)) > len(run) / 3
        for run in _ALPHANUMERIC_RUN.findall(token)
    )
