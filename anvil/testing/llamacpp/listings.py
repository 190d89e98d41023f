"""The metadata responses of each emulated engine: health, model list and properties."""

import secrets

from anvil.testing.llamacpp.generation import BUILD_INFO, Json
from anvil.testing.llamacpp.settings import FakeEngineSettings
from anvil.testing.script import Response

CREATED_TIMESTAMP = 1_700_000_000


def get_metadata_response(settings: FakeEngineSettings, path: str) -> Response | None:
    page_builders = {
        "llama.cpp": _build_llamacpp_pages,
        "vllm": _build_vllm_pages,
        "sglang": _build_vllm_pages,
        "ollama": _build_ollama_pages,
    }
    page = page_builders[settings.engine](settings).get(path)
    return None if page is None else Response(200, page)


def _get_model_names(settings: FakeEngineSettings) -> list[str]:
    return [settings.model, *settings.other_models]


def _build_model_entry(name: str, owner: str) -> Json:
    return {"id": name, "object": "model", "created": CREATED_TIMESTAMP, "owned_by": owner}


def _build_llamacpp_pages(settings: FakeEngineSettings) -> Json:
    meta = {
        "vocab_type": 2,
        "n_vocab": 49152,
        "n_ctx": settings.context,
        "n_ctx_train": max(settings.context, 8192),
        "n_embd": 576,
        "n_params": settings.parameters,
        "size": settings.size,
    }
    capabilities = ["completion", "multimodal"] if settings.modalities else ["completion"]
    models = {
        "models": [
            {"name": name, "model": name, "type": "model", "capabilities": capabilities}
            for name in _get_model_names(settings)
        ],
        "object": "list",
        "data": [
            _build_model_entry(name, "llamacpp") | {"aliases": [name], "tags": [], "meta": meta}
            for name in _get_model_names(settings)
        ],
    }
    health = {"status": "ok"}
    return {
        "/health": health,
        "/v1/health": health,
        "/v1/models": models,
        "/props": _build_props(settings),
    }


def _build_props(settings: FakeEngineSettings) -> Json:
    return {
        "default_generation_settings": {"params": {"n_predict": -1}, "n_ctx": settings.context},
        "total_slots": settings.slots,
        "model_alias": settings.model,
        "model_path": settings.model_path or f"/models/{settings.model}.gguf",
        "modalities": {
            modality: modality in settings.modalities for modality in ("vision", "audio")
        },
        "media_marker": f"<__media_{secrets.token_hex(16)}__>",
        "chat_template": settings.chat_template,
        "chat_template_caps": {
            "supports_parallel_tool_calls": settings.tools,
            "supports_system_role": True,
            "supports_tool_calls": settings.tools,
            "supports_tools": settings.tools,
        },
        "build_info": BUILD_INFO,
        "is_sleeping": False,
    }


def _build_vllm_pages(settings: FakeEngineSettings) -> Json:
    extra = {
        "root": settings.model_path or settings.model,
        "parent": None,
        "max_model_len": settings.context,
    }
    data = [
        _build_model_entry(name, settings.engine) | extra for name in _get_model_names(settings)
    ]
    return {"/health": b"", "/v1/models": {"object": "list", "data": data}}


def _build_ollama_pages(settings: FakeEngineSettings) -> Json:
    tag_entries = [
        {"name": name, "model": name, "size": settings.size} for name in _get_model_names(settings)
    ]
    model_entries = [
        _build_model_entry(name, f"library/{name}".split("/")[-2])
        for name in _get_model_names(settings)
    ]
    capabilities = ["completion", *settings.modalities, *(["tools"] if settings.tools else [])]
    return {
        "/": "Ollama is running",
        "/api/version": {"version": "0.24.0"},
        "/api/tags": {"models": tag_entries},
        "/api/ps": {"models": [tag_entries[0] | {"context_length": settings.context}]},
        "/api/show": {"capabilities": capabilities},
        "/v1/models": {"object": "list", "data": model_entries},
    }
