"""`[serves]`: the multiplexer's recipes."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Annotated

from attrs import frozen

from anvil.config.addresses import is_loopback, parse_host_and_port
from anvil.config.value_types import (
    EnvName,
    Id,
    Name,
    PositiveInt,
    Seconds,
    UrlPath,
    ValueRule,
    make_pattern_rule,
    make_range_rule,
)

PORT_PLACEHOLDER = "{port}"

CommandArgument = Annotated[str, ValueRule(lambda text: "\0" not in text, "a string without a NUL")]
LoopbackAddress = Annotated[
    str,
    ValueRule(
        lambda text: (parts := parse_host_and_port(text)) and is_loopback(parts[0]),
        "a loopback HOST:PORT such as 127.0.0.1:26846; other machines connect through the gateway",
    ),
]
GpuUuid = Annotated[
    str, make_pattern_rule(r"(GPU|MIG)-[\w/-]+", "a UUID as `nvidia-smi -L` shows it")
]


@frozen(kw_only=True)
class RecipeConfig:
    id: Id
    command: tuple[CommandArgument, ...]
    gpu: str | tuple[str, ...] = ()
    vram_mib: PositiveInt | None = None  # On each of its GPUs.
    env: Mapping[str, CommandArgument] = frozendict()
    stop_command: tuple[CommandArgument, ...] = ()
    preload: bool = False
    idle_unload_s: Seconds | None = None
    max_concurrency: PositiveInt | None = None
    context_limit: PositiveInt | None = None
    model: Name | None = None
    auth_env: EnvName | None = None
    health_path: UrlPath = "/health"
    start_timeout_s: Seconds = 900
    stop_timeout_s: Seconds = 10

    @property
    def gpus(self) -> tuple[str, ...]:
        return (self.gpu,) if isinstance(self.gpu, str) else tuple(dict.fromkeys(self.gpu))

    @property
    def weights(self) -> str | None:
        """The model argument of a llama.cpp, vLLM or SGLang `command`."""
        return self.get_option("-m", "--model", "--model-path") or self.get_option("serve")

    def get_option(self, *flags: str) -> str | None:
        """Return the last value of `flags` in `command`, as `--flag value` or `--flag=value`."""
        option_value = None
        for argument, next_argument in zip_longest(self.command, self.command[1:]):
            flag, separator, value = argument.partition("=")
            if flag in flags:
                option_value = value if separator else next_argument
        return option_value


@frozen(kw_only=True)
class GpuConfig:
    id: Id
    uuid: GpuUuid | None = None
    vram_mib: PositiveInt | None = None


@frozen(kw_only=True)
class ServesConfig:
    listen: LoopbackAddress = "127.0.0.1:26846"
    turn_s: Annotated[float, make_range_rule(0, 86400)] = 30
    max_wait_s: Seconds | None = None
    max_queue: PositiveInt = 256
    gpus: tuple[GpuConfig, ...] = ()
    recipes: tuple[RecipeConfig, ...] = ()

    @property
    def url(self) -> str:
        return f"http://{self.listen}"

    def can_run_together(self, recipes: Iterable[RecipeConfig]) -> bool:
        """Return whether `recipes` fit in VRAM together. One without `vram_mib` shares no GPU."""
        capacity_mib = {gpu.id: gpu.vram_mib or 0 for gpu in self.gpus}
        required_mib: dict[str, list[float]] = {}
        for recipe in recipes:
            for gpu in recipe.gpus:
                required_mib.setdefault(gpu, []).append(recipe.vram_mib or float("inf"))
        return all(
            len(sizes) == 1 or sum(sizes) <= capacity_mib.get(gpu, 0)
            for gpu, sizes in required_mib.items()
        )
