"""Classification of a prompt that is substituted for the user's in a recorded harness request."""

import json
import re

from anvil.dialects.registry import DIALECTS
from anvil.quality.classifier.classification import classify_request

# In the recordings, filler text also replaced the quotation marks that opencode adds to a prompt.
_TASK_PLACEHOLDER = re.compile(
    r"(?:(?<=\")(\w))?MOCK_TASK: read the notes file and change world to anvil\.\w?"
)


def classify_in_recorded_request(path, body, prompt):
    escaped = json.dumps(prompt)[1:-1]
    text, count = _TASK_PLACEHOLDER.subn(
        lambda match: f'\\"{escaped}\\"' if match[1] else escaped, json.dumps(body)
    )
    assert count
    inbound = DIALECTS[path.partition("?")[0]].parse_request(text.encode(), {})
    return classify_request(inbound.iter_user_texts())
