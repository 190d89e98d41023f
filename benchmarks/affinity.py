"""Measure the engines' cost under each replica strategy: `python -m benchmarks.affinity`.

Conversations that share a system prompt send their turns in one random order to four real
llama.cpp replicas. Each policy gets the same turns and freshly started replicas.
"""

import random
import statistics
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import click
import openai
from attrs import asdict, frozen
from prometheus_client.parser import text_string_to_metric_families
from rich import box
from rich.console import Console
from rich.table import Table

from anvil.testing.processes import ProcessStartError, ServerProcess, start_anvil
from benchmarks.gateways import ALIAS, start_rust_router
from benchmarks.options import OUTPUT_PATH, make_multi_choice_option, write_json
from benchmarks.report import format_number
from tests.real.servers import start_llama

POLICIES = ("round_robin", "affinity", "sglang-router")
REPLICA_COUNT = 4
CONTEXT_TOKENS = 4096
SYSTEM_WORDS, TURN_WORDS, REPLY_TOKENS = 100, 60, 4

_WORDS = "read write test build file line name value error change list check move add find keep"


@frozen
class AffinityPlan:
    conversations: int
    turns: int
    callers: int
    cache_mib: int
    seed: int


@frozen
class AffinityResult:
    tokens_by_replica: list[int]
    first_token_ms: list[float]


class AffinityConversation:
    def __init__(self, seed: str) -> None:
        self._rng = random.Random(seed)
        self._messages = [
            {"role": "system", "content": _generate_text(random.Random(0), SYSTEM_WORDS)}
        ]
        self._lock = threading.Lock()

    def send_turn(self, client: openai.OpenAI) -> float:
        """Send the next turn, and return the time to the first token in milliseconds."""
        with self._lock:
            self._messages.append(
                {"role": "user", "content": _generate_text(self._rng, TURN_WORDS)}
            )
            start_time = time.monotonic()
            stream = client.chat.completions.create(
                model=ALIAS,
                messages=self._messages,
                max_tokens=REPLY_TOKENS,
                temperature=0,
                stream=True,
            )
            events = [(time.monotonic(), choice) for event in stream for choice in event.choices]
            if not events or not events[-1][1].finish_reason:
                raise click.ClickException("A reply ended without a finish reason.")
            reply = "".join(choice.delta.content or "" for _, choice in events)
            self._messages.append({"role": "assistant", "content": reply})
            return (events[0][0] - start_time) * 1000


def _generate_text(rng: random.Random, word_count: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=word_count)) + "."


def start_gateway(policy: str, directory: Path, replicas: list[ServerProcess]) -> ServerProcess:
    if policy == "sglang-router":
        return start_rust_router(
            policy, directory, [replica.url for replica in replicas], "cache_aware"
        )
    members = ", ".join(
        f'{{ id = "r{index}", base_url = "{replica.base_url}", max_concurrency = 1 }}'
        for index, replica in enumerate(replicas)
    )
    config = f"""
        [[router.tiers]]
        id = "pool"
        model = "smol"
        context_limit = {CONTEXT_TOKENS}
        health_path = "/health"
        replica_strategy = "{policy}"
        replicas = [{members}]

        [router.model_routes]
        {ALIAS} = "pool"
    """
    return start_anvil(directory, config)


def fetch_prompt_token_count(replica: ServerProcess) -> int:
    with urllib.request.urlopen(f"{replica.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return int(values["llamacpp:prompt_tokens_total"])


def measure_policy(policy: str, plan: AffinityPlan) -> AffinityResult:
    conversations = [
        AffinityConversation(f"{plan.seed}-{index}") for index in range(plan.conversations)
    ]
    order = conversations * plan.turns
    random.Random(plan.seed).shuffle(order)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = ["--metrics", "--cache-ram", plan.cache_mib]
        replicas = [
            stack.enter_context(start_llama(directory, context=CONTEXT_TOKENS, flags=flags))
            for _ in range(REPLICA_COUNT)
        ]
        gateway = stack.enter_context(start_gateway(policy, directory, replicas))
        client = openai.OpenAI(base_url=gateway.base_url, api_key="none", max_retries=0)
        with client, ThreadPoolExecutor(plan.callers) as executor:
            latencies = list(
                executor.map(lambda conversation: conversation.send_turn(client), order)
            )
        return AffinityResult(list(map(fetch_prompt_token_count, replicas)), latencies)


def build_table(results: dict[str, AffinityResult]) -> Table:
    table = Table("", box=box.MARKDOWN)
    headings = ("Prompt tokens evaluated", "to round_robin", "by replica", "First token ms", "p90")
    for heading in headings:
        table.add_column(heading, justify="right")
    totals = {policy: sum(result.tokens_by_replica) for policy, result in results.items()}
    for policy, result in results.items():
        deciles = statistics.quantiles(result.first_token_ms, n=10, method="inclusive")
        ratio = totals[policy] / totals["round_robin"] if "round_robin" in totals else None
        distribution = " ".join(map(str, result.tokens_by_replica))
        latencies = format_number(deciles[4]), format_number(deciles[8])
        table.add_row(
            policy, format_number(totals[policy]), format_number(ratio), distribution, *latencies
        )
    return table


@click.command(help=__doc__, context_settings={"show_default": True})
@make_multi_choice_option("--policies", POLICIES)
@click.option("--conversations", default=8, type=click.IntRange(2))
@click.option("--turns", default=8, type=click.IntRange(1, 40))
@click.option("--callers", default=2, type=click.IntRange(1), help="Turns in flight at once.")
@click.option("--cache-mib", default=8192, help="Each replica's prompt cache in RAM.")
@click.option("--seed", default=0)
@click.option("--json", "json_path", type=OUTPUT_PATH, help="Write every turn's metrics here.")
def main(policies: list[str], json_path: Path | None, **settings: int) -> None:
    plan, results = AffinityPlan(**settings), {}
    for policy in policies:
        click.echo(f"{policy}: {plan.conversations * plan.turns} turns", err=True)
        try:
            results[policy] = measure_policy(policy, plan)
        except (ProcessStartError, openai.OpenAIError) as error:
            raise click.ClickException(f"{policy}: {error}") from error
    Console(width=170).print(build_table(results))
    if json_path:
        serialized = {policy: asdict(result) for policy, result in results.items()}
        write_json(json_path, plan=asdict(plan), results=serialized)


if __name__ == "__main__":
    main()
