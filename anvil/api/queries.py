"""Query string parsing for the read endpoints. An unknown filter is rejected, not ignored."""

from anvil.config.value_types import format_suggestion
from anvil.errors.api import make_bad_request_error
from anvil.wire.request import HttpRequest


def parse_query(request: HttpRequest, *allowed_keys: str) -> dict[str, str]:
    """Return the query parameters. Raise a 400 `ApiError` for a key outside `allowed_keys`."""
    query = request.query
    for key in query.keys() - allowed_keys:
        suggestion = format_suggestion(key[:100], allowed_keys)
        raise make_bad_request_error(f"There is no parameter {key[:100]!r}; {suggestion}")
    return query


def parse_limit(query: dict[str, str], default: int, maximum: int) -> int:
    text = query.get("limit", str(default))
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= maximum):
        raise make_bad_request_error(f"limit must be an integer from 1 to {maximum}.")
    return int(text)
