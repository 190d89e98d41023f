"""Creating and editing config files."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from anvil.config.editor import create_config, edit_config, set_alias
from anvil.config.loader import load_config
from anvil.errors.config import ConfigError
from anvil.storage.atomic_files import write_file_atomically

TIERS = """\
# Two tiers.
[[router.tiers]]
id = "a"
base_url = "http://127.0.0.1:1/v1"
context_limit = 8

[[router.tiers]]
id = "b"  # The candidate.
base_url = "http://127.0.0.1:2/v1"
context_limit = 8
"""
ROUTES = '[router.model_routes]\nllm.primary = "a"  # Keep me.\nllm.other = "a"\n'
LAYOUTS = [
    TIERS + ROUTES,
    ROUTES + "[server]\n" + TIERS,
    TIERS + '[server]\n[router.model_routes]\n" LLM.Primary" = "a"\n"llm.other" = "a"',
    TIERS + '[router.model_routes.llm]\nprimary = "a"\nother = "a"\n',
    '[router]\nmodel_routes = { llm.primary = "a", "llm.other" = "a" }\n' + TIERS,
    '[router]\nmodel_routes.llm.primary = "a"\nmodel_routes.llm.other = "a"\n' + TIERS,
]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "anvil.toml"
    path.write_text(TIERS + ROUTES)
    return path


def update_alias(path, alias, tier):
    with edit_config(path) as document:
        set_alias(document, alias, tier)
    return load_config(path).router.model_routes


@pytest.mark.parametrize("text", LAYOUTS)
def test_aliases_are_updated_added_and_removed_in_any_layout(path, text):
    path.write_text(text)
    assert update_alias(path, "llm.Primary", "b") == {"llm.primary": "b", "llm.other": "a"}
    expected_text = text.replace('rimary = "a"', 'rimary = "b"')
    assert path.read_text() == expected_text.replace('rimary" = "a"', 'rimary" = "b"')
    routes = update_alias(path, "llm.new", "b")
    assert routes == {"llm.primary": "b", "llm.other": "a", "llm.new": "b"}
    assert update_alias(path, "llm.primary", None) == {"llm.other": "a", "llm.new": "b"}


@pytest.mark.parametrize("text", [TIERS, TIERS + "[server]\n[router]\nrelay_timeout = 3\n"])
def test_the_first_alias_creates_the_routes_table(path, text):
    path.write_text(text)
    assert update_alias(path, "llm.primary", "b") == {"llm.primary": "b"}


def test_crlf_and_bom_are_preserved(path):
    original = b"\xef\xbb\xbf" + (TIERS + ROUTES).replace("\n", "\r\n").encode()
    path.write_bytes(original)
    update_alias(path, "llm.primary", "b")
    assert path.read_bytes() == original.replace(b'primary = "a"', b'primary = "b"')


def test_mode_owner_and_symlink_are_preserved(path, tmp_path):
    path.chmod(0o640)
    owner = (12345, 54321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    link = tmp_path / "link.toml"
    link.symlink_to(path)
    update_alias(link, "llm.primary", "b")
    file_stat = path.stat()
    assert link.is_symlink()
    assert load_config(path).router.model_routes["llm.primary"] == "b"
    assert (stat.S_IMODE(file_stat.st_mode), file_stat.st_uid, file_stat.st_gid) == (0o640, *owner)


def test_an_invalid_edit_leaves_the_file_unchanged(path):
    with pytest.raises(ConfigError, match="unknown tier"):
        update_alias(path, "llm.primary", "nowhere")
    assert path.read_text() == TIERS + ROUTES
    assert list(path.parent.iterdir()) == [path]


def test_concurrent_edits_are_all_saved(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: update_alias(path, f"n{index}", "b"), range(6)))
    assert len(load_config(path).router.model_routes) == 8


def test_create_config_replaces_a_file_only_with_overwrite(path):
    with pytest.raises(ConfigError, match="already exists"):
        create_config(path, TIERS)
    assert create_config(path, TIERS, overwrite=True) == load_config(path)


def test_a_write_failure_raises_config_error(path):
    with pytest.raises(ConfigError, match="cannot be written"):
        create_config(path / "inside.toml", TIERS)


def test_a_new_state_file_is_private(tmp_path):
    path = tmp_path / "new" / "token"
    write_file_atomically(path, b"secret")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"secret", 0o600)
