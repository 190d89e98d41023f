"""Helpers that run a real llama-server on a free port."""

from pathlib import Path

from anvil.models.downloads.weights import (
    SMALL_STARTER_MODEL,
    STARTER_MODEL,
    download_and_convert,
    resolve_model,
)
from anvil.provisioning.engine_install import install_engine
from anvil.testing.processes import ServerProcess, find_free_port
from tests.real.minilm import convert_minilm

TOOLS_TEMPLATE = Path(__file__).with_name("tools.jinja")
CHAT_MODELS = {"135M": SMALL_STARTER_MODEL, "360M": STARTER_MODEL}
PURPOSE_MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
PURPOSE_FLAGS = {"embed": ["--embeddings"], "rerank": ["--rerank"]}


def get_model_path(model):
    """Return the GGUF file for `135M`, `360M`, `embed` or `rerank`, creating it on first use."""
    if model in CHAT_MODELS:
        return resolve_model(CHAT_MODELS[model])
    return download_and_convert(PURPOSE_MODELS[model], "F16", convert_minilm)


def start_llama(
    directory, model="135M", *, name="smol", context=2048, slots=1, tools=False, port=None, flags=()
):
    """Start llama-server, and return it when it is ready. `context` is per slot."""
    port = port or find_free_port()
    server_path = install_engine(should_use_gpu=False).server_path
    command = [
        *(server_path, "--host", "127.0.0.1", "--port", port, "--offline"),
        *("-m", get_model_path(model), "-a", name, "-c", context * slots, "-np", slots, "-t", 1),
        *(("--chat-template-file", TOOLS_TEMPLATE, "--reasoning", "off") if tools else ()),
        *PURPOSE_FLAGS.get(model, ()),
        *flags,
    ]
    return ServerProcess(command, port, directory).wait_until_ready("/health")
