"""Scripted models, config builders and the base class of the evidence tests."""

import base64
import json
import re
import zlib
from difflib import SequenceMatcher

from anvil.config.sections.quality import WORK_CLASSES
from anvil.evidence import tasks
from anvil.evidence.client import EvidenceClient, ProgressCallbacks
from anvil.evidence.tasks.chat import ChatTask
from anvil.evidence.tasks.edits import EditTask
from anvil.evidence.tasks.planning import PlanningTask
from anvil.evidence.tasks.review import ReviewTask
from anvil.service_client.client import ServiceClient
from anvil.testing.gateway import GatewayTestCase
from anvil.testing.llamacpp import Reply, ToolCall

NO_APPROVAL = ProgressCallbacks()
AUTO_APPROVE = ProgressCallbacks(approve_cost=lambda purpose, usd: True)
LONG_TOKENS = 300


def iter_edit_blocks(original_files, edited_files):
    """Yield a SEARCH/REPLACE block for each changed file, from the changed function's `def`."""
    for path in original_files:
        old, new = original_files[path].splitlines(True), edited_files[path].splitlines(True)
        changes = [op for op in SequenceMatcher(None, old, new).get_opcodes() if op[0] != "equal"]
        if changes:
            start = min(changes[0][1], len(old) - 1)
            while start and not old[start].startswith("def "):
                start -= 1
            search, replacement = "".join(old[start:]), "".join(new[start:])
            yield f"{path}\n<<<<<<< SEARCH\n{search}=======\n{replacement}>>>>>>> REPLACE\n"


def solve_task(task, *, is_correct=True):
    """Return a well-formed reply to `task`, which is correct only if `is_correct`."""
    if isinstance(task, PlanningTask):
        order = task.requirements if is_correct else task.requirements[::-1]
        return "\n".join(f"{number}. {step}: build it" for number, step in enumerate(order, 1))
    if isinstance(task, EditTask):
        wrong_files = {
            path: text.replace("return ", "return -") for path, text in task.expected_files.items()
        }
        edited_files = task.expected_files if is_correct else wrong_files
        return "\n".join(iter_edit_blocks(task.original_files, edited_files))
    if isinstance(task, ReviewTask):
        return json.dumps(
            {"line": task.bug_line + (not is_correct), "why": "it breaks the docstring"}
        )
    if isinstance(task, ChatTask):
        bullets = [
            f"- we have {task.answer + (not is_correct)}",
            f"- {task.required_word}",
            "- c",
            "- d",
            "- e",
        ]
        return "\n".join([*bullets[: task.bullet_count], task.closing_line])
    return json.dumps(
        {vault: code if is_correct else "000000" for vault, code in task.codes.items()}
    )


def make_task_solver(is_correct=lambda work_class, task_index: True, sample_count=40):
    """Return a model that passes a preflight and answers the built-in tasks of seed 0."""
    tasks_by_prompt = {}
    for work_class in WORK_CLASSES:
        for task_index in range(sample_count):
            task = tasks.generate_task(work_class, 0, task_index, LONG_TOKENS)
            tasks_by_prompt[task.prompt] = task, is_correct(work_class, task_index)

    def answer_request(request):
        prompt = request.json["messages"][-1]["content"]
        if isinstance(prompt, str) and prompt in tasks_by_prompt:
            task, should_be_correct = tasks_by_prompt[prompt]
            return solve_task(task, is_correct=should_be_correct)
        return answer_preflight(request)

    return answer_request


def answer_preflight(request):
    """Return the correct reply to a preflight request."""
    last_message = request.json["messages"][-1]
    prompt = last_message["content"]
    if isinstance(prompt, list):
        image = base64.b64decode(prompt[0]["image_url"]["url"].partition(",")[2])
        red, green, blue = zlib.decompress(image[41:-16])[1:4]
        return "blue" if blue else "yellow" if red and green else "red" if red else "green"
    if last_message["role"] == "tool":
        return f"It is station {re.search(r'[0-9]+', prompt)[0]}."
    if match := re.search(r"weather in (\w+)", prompt):
        return Reply(tool_calls=[ToolCall("get_weather", {"city": match[1]})])
    if match := re.search(r"in (\w+), in room (\d+)", prompt):
        return json.dumps({"city": match[1], "room": int(match[2])})
    if codes := re.findall(r"the (\w+) vault is (\d+)", prompt):
        return json.dumps(dict(codes))
    return ", ".join(map(str, range(1, 21))) if "Count" in prompt else "Paris, of course."


def make_tier_toml(name, llama, settings=""):
    return f"""
[[router.tiers]]
id = "{name}"
base_url = "{llama.base_url}"
metadata_source = "upstream"
{settings}
"""


def make_cloud_tier_toml(name, llama):
    return f"""
[[router.tiers]]
id = "{name}"
base_url = "{llama.base_url}"
privacy = "cloud"
model = "{llama.model}"
context_limit = 8192
cost_input_per_mtok = 3
cost_output_per_mtok = 15
max_usd_per_day = 100
"""


def make_routes_toml(**tiers):
    return "[router.model_routes]\n" + "".join(
        f'llm.{alias} = "{tier_id}"\n' for alias, tier_id in tiers.items()
    )


def make_ladder_toml(*names, settings=""):
    return f"[quality]\nladder = {json.dumps([f'llm.{name}' for name in names])}\n{settings}\n"


class EvidenceTestCase(GatewayTestCase):
    def start_model(self, name, default=answer_preflight, **settings):
        return self.start_fake_llama(model=name, default=default, **{"context": 8192} | settings)

    def start_gateway_and_client(self, toml, **options):
        self.running_gateway = self.start_gateway(toml, **options)
        gateway = self.running_gateway
        self.client = EvidenceClient(
            ServiceClient(self.reactor, gateway.url, gateway.operator_token)
        )

    def list_attempts(self):
        return [attempt for record in self.running_gateway.records for attempt in record.attempts]

    async def fetch_tier_state(self, name):
        return (await self.client.fetch_serving_state()).get_tier(name)
