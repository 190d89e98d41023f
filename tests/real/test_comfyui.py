"""The shipped example against a real ComfyUI, whose URL is in ANVIL_TEST_COMFYUI."""

import os
import struct

import pytest

from tests.media import official_clients
from tests.media.base import WORKFLOWS_DIRECTORY

COMFYUI_URL = os.environ.get("ANVIL_TEST_COMFYUI")


@pytest.mark.skipif(not COMFYUI_URL, reason="ANVIL_TEST_COMFYUI is not set")
def test_the_official_clients_download_the_examples_image(anvil, tmp_path):
    example = (WORKFLOWS_DIRECTORY / "example.toml").read_text()
    example = example.replace("http://127.0.0.1:8188", COMFYUI_URL)
    gateway = anvil(example.replace("blank.json", str(WORKFLOWS_DIRECTORY / "blank.json")))
    [image] = set(official_clients.run_clients(gateway.url, "unused", tmp_path).values())
    assert image.startswith(b"\x89PNG")
    assert struct.unpack(">II", image[16:24]) == (24, 16)
    assert b"EmptyImage" not in image
