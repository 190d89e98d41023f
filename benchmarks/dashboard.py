"""Measure an open dashboard's CPU cost to browser and gateway: `python -m benchmarks.dashboard`."""

import http.client
import json
import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from urllib.request import urlopen

from playwright.sync_api import Browser, sync_playwright

from anvil.telemetry.recorder import MAX_RECENT_RECORDS
from anvil.testing.processes import ServerProcess, start_anvil, start_fake_llama
from benchmarks.process_stats import read_cpu_seconds
from tests.api.dashboard.browser import launch_browser

# Each view, and a CSS selector that matches once its data is rendered.
VIEWS = {"overview": "article", "requests": "td", "models": "td", "playground": "option"}
ROUNDS = 7


def build_config(engine: ServerProcess, alias_count: int) -> str:
    """Return a config with a separate tier for every alias, which is the worst case to render."""
    tier = f'base_url = "{engine.base_url}"\nmodel = "fake"\ncontext_limit = 8192'
    tiers = [
        f'[[router.tiers]]\nid = "t{index}"\n{tier}\nmax_concurrency = 4'
        for index in range(alias_count)
    ]
    routes = [f'llm.m{index} = "t{index}"' for index in range(alias_count)]
    return "\n".join([*tiers, "[router.model_routes]", *routes])


def send_traffic(anvil: ServerProcess, alias_count: int, count: int) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", anvil.port)) as connection:
        for index in range(count):
            messages = [{"role": "user", "content": "Hi"}]
            body = {"model": f"llm.m{index % alias_count}", "messages": messages, "stream": True}
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            assert b"[DONE]" in connection.getresponse().read()


def measure_view(browser: Browser, anvil: ServerProcess, view: str) -> str:
    """Return the CPU milliseconds to open `view`, to refresh it and to serve it, as table columns.

    The first two are the time of the page's main thread: scripts, styles, layout and paint.
    """
    with browser.new_context() as context:
        page, readings, paths = context.new_page(), [], set()
        page.on("request", lambda request: paths.add(request.url.removeprefix(anvil.url)))
        devtools = context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(f"{anvil.url}/ui#{view}")
        page.wait_for_selector(VIEWS[view], state="attached")
        for _ in range(ROUNDS + 1):
            page.wait_for_timeout(1000)
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            readings += [
                metric["value"] * 1000 for metric in metrics if metric["name"] == "TaskDuration"
            ]
            page.wait_for_event("response")
    refresh = median(after - before for before, after in pairwise(readings))
    polled_paths = [path for path in paths if path.startswith("/v1/")]
    gateway_cpu_ms = median(measure_gateway_cpu_ms(anvil, polled_paths) for _ in range(ROUNDS))
    return f"{readings[0]:>10.0f}{refresh:>10.1f}{gateway_cpu_ms:>10.1f}"


def measure_gateway_cpu_ms(anvil: ServerProcess, paths: list[str]) -> float:
    before = read_cpu_seconds(anvil.process.pid)
    for path in paths:
        with urlopen(anvil.url + path) as response:
            response.read()
    return (read_cpu_seconds(anvil.process.pid) - before) * 1000


def main() -> None:
    print(f"{'CPU, ms':<42}{'opening':>10}{'refresh':>10}{'gateway':>10}")
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = launch_browser(playwright, directory)
        with start_fake_llama(Path(directory)) as engine:
            for alias_count, record_count in (
                (20, MAX_RECENT_RECORDS // 10),
                (200, MAX_RECENT_RECORDS),
            ):
                config = build_config(engine, alias_count)
                with start_anvil(Path(directory, str(alias_count)), config) as anvil:
                    send_traffic(anvil, alias_count, record_count)
                    for view in VIEWS:
                        name = f"{view}, {alias_count} aliases, {record_count:,} records"
                        print(f"{name:<42}{measure_view(browser, anvil, view)}", flush=True)


if __name__ == "__main__":
    main()
