"""The manual matches the code: its examples load, and it names every key, path and error code."""

import ast
import re
import textwrap
import tomllib
from pathlib import Path
from typing import get_args, get_type_hints

import attrs
import pytest
import tomlkit

from anvil.config.loader import load_config, parse_config
from anvil.config.sections.root import ConfigSections
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config

ROOT = Path(__file__).parent.parent
MANUAL_PAGES = sorted((ROOT / "docs").rglob("*.md"))
TOML_BLOCK_PATTERN = re.compile(r"^ *```toml\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
EXAMPLES = [
    pytest.param(textwrap.dedent(block), id=f"{page.name}-{number}")
    for page in (ROOT / "README.md", *MANUAL_PAGES)
    for number, block in enumerate(TOML_BLOCK_PATTERN.findall(page.read_text()), start=1)
]

LOCAL_TIER = {"base_url": "http://127.0.0.1:8080/v1", "metadata_source": "upstream"}
CLOUD_TIER = {
    "base_url": "https://api.example.com/v1",
    "privacy": "cloud",
    "context_limit": 200000,
    "cost_input_per_mtok": 3,
    "cost_output_per_mtok": 15,
    "max_usd_per_day": 10,
}
TIERS = {"local": LOCAL_TIER, "fast": LOCAL_TIER, "heavy": LOCAL_TIER, "cloud": CLOUD_TIER}
ALIASES = {"primary": "local", "quick": "local", "fast": "fast", "heavy": "heavy", "cloud": "cloud"}


def complete_fragment(text):
    """Add the default tiers, aliases and ladder to the TOML `text`, without overriding its keys."""
    config = tomllib.loads(text)
    router = config.setdefault("router", {})
    tiers = router.setdefault("tiers", [])
    declared_ids = {tier.get("id") for tier in tiers}
    tiers += [{"id": name, **tier} for name, tier in TIERS.items() if name not in declared_ids]
    routes = router.setdefault("model_routes", {})
    for name, tier in ALIASES.items():
        if name not in routes.get("llm", {}):
            routes.setdefault(f"llm.{name}", tier)
    if "quality" in config:
        config["quality"].setdefault("ladder", ["llm.fast", "llm.heavy", "llm.cloud"])
    return tomlkit.dumps(config)


def iter_config_keys(config_type):
    """Yield the name of every field of `config_type` and of its nested tables."""
    if isinstance(config_type, type) and attrs.has(config_type):
        hints = get_type_hints(config_type)
        for field in attrs.fields(config_type):
            if field.init:
                yield field.name
                yield from iter_config_keys(hints[field.name])
    for type_argument in get_args(config_type):
        yield from iter_config_keys(type_argument)


@pytest.mark.parametrize("text", EXAMPLES)
def test_an_example_loads(text):
    assert parse_config(complete_fragment(text), ROOT / "etc" / "anvil.toml").router.tiers


def test_the_shipped_config_loads():
    assert load_config(ROOT / "etc" / "anvil.toml").router.model_routes


def test_every_config_key_is_documented():
    """Search only code spans, because words such as `default` and `model` also occur in prose."""
    manual = "".join(page.read_text() for page in MANUAL_PAGES)
    code = re.findall(r"```.*?```|`[^`\n]+`", manual, re.DOTALL)
    assert set(iter_config_keys(ConfigSections)) - set(re.findall(r"\w+", " ".join(code))) == set()


def iter_error_codes(module_path):
    """Yield the error codes that the module raises, as literals or as module-level constants."""
    code_argument_index = {
        "make_unavailable_error": 0,
        "JobFailedError": 0,
        "ApiError": 1,
        "make_bad_request_error": 1,
        "make_upstream_error": 1,
    }
    tree = ast.parse(module_path.read_text())
    constants = {
        ast.unparse(node.targets[0]): node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
    }
    for call in ast.walk(tree):
        if (
            isinstance(call, ast.Call)
            and (index := code_argument_index.get(ast.unparse(call.func))) is not None
        ):
            for code in call.args[index : index + 1]:
                if isinstance(code := constants.get(ast.unparse(code), code), ast.Constant):
                    yield code.value


def test_every_error_code_is_documented():
    cli_only_codes = {"not_asked", "unexpected"}
    raised_codes = {
        code for module in (ROOT / "anvil").rglob("*.py") for code in iter_error_codes(module)
    }
    pages = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/media.md").read_text()
    assert raised_codes - set(re.findall(r"`(\w+)`", pages)) == cli_only_codes


class DocumentedPathTests(GatewayTestCase):
    def test_every_path_is_documented(self):
        gateway = self.start_gateway(build_single_tier_config(self.start_fake_llama()))
        rules = gateway.program.site.app.url_map.iter_rules()
        served_paths = {re.sub("<.*?>", "*", rule.rule).rstrip("/") for rule in rules}
        documented_paths = re.findall(r"[` ](/[^`]+)`", (ROOT / "docs/api.md").read_text())
        assert served_paths - {re.sub("[A-Z]+", "*", path) for path in documented_paths} == set()


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *MANUAL_PAGES], ids=lambda page: page.name)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in get_anchors(target)
