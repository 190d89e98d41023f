"""Removal of a tier's API key and address from an engine's error messages."""

import re
from urllib.parse import urlsplit

KEY_FRAGMENT_LENGTH = 8
REDACTION_MARKER = "[hidden]"


def redact_message(message: str, api_key: str | None, url: str) -> str:
    """Return `message` without `url`, its host, `api_key`, or any word with a fragment of it."""
    message = message.replace(url, REDACTION_MARKER).replace(urlsplit(url).netloc, REDACTION_MARKER)
    if api_key is None:
        return message
    if len(api_key) < KEY_FRAGMENT_LENGTH:
        # A placeholder key such as "x" also occurs inside ordinary words.
        return re.sub(rf"(?<!\w){re.escape(api_key)}(?!\w)", REDACTION_MARKER, message)
    fragments = {
        api_key[start : start + KEY_FRAGMENT_LENGTH]
        for start in range(len(api_key) - KEY_FRAGMENT_LENGTH + 1)
    }

    def redact_word(match: re.Match[str]) -> str:
        return REDACTION_MARKER if any(fragment in match[0] for fragment in fragments) else match[0]

    return re.sub(r"\S+", redact_word, message.replace(api_key, REDACTION_MARKER))
