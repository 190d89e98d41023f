"""The engine and the model that the fake server emulates."""

from collections.abc import Collection
from typing import Literal

from attrs import define, field

from anvil.testing.llamacpp.tokenizer import CHAT_TEMPLATE


@define(kw_only=True, eq=False)
class FakeEngineSettings:
    """The settings of `FakeLlama` that determine the content of its responses."""

    model: str = "fake"
    context: int = 131072
    slots: int = 4
    modalities: Collection[Literal["vision", "audio"]] = ()
    tools: bool = True
    engine: Literal["llama.cpp", "vllm", "sglang", "ollama"] = "llama.cpp"
    other_models: Collection[str] = ()
    model_path: str | None = None
    parameters: int = 134_515_008
    size: int = 143_025_408
    chat_template: str = field(default=CHAT_TEMPLATE, repr=False)
    dimensions: int = 32
