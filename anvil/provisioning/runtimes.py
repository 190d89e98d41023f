"""The launch data of each engine that anvil can run. To support another, add a row."""

from collections.abc import Mapping

from attrs import frozen


@frozen(kw_only=True)
class RuntimeSpec:
    program: tuple[str, ...]
    # Templates for `build_arguments`. A template is omitted if one of its placeholders is None.
    argument_templates: tuple[str, ...]
    model_format: str
    working_mib: int  # Activations and CUDA graphs, on each GPU.
    # Working memory that the engine allocates outside of its {memory_fraction}.
    memory_fraction_excluded_mib: int = 0
    # Layers may be split between unequal GPUs and RAM. If false, the GPUs must be equal.
    splits_layers: bool = False
    is_embedded: bool = False  # anvil can install it.
    # By a card's tool_format. None if the engine derives the parser from the chat template.
    tool_parsers: Mapping[str, str] | None = None
    # By the prefix of a thinking model's architecture.
    reasoning_parsers: Mapping[str, str] = frozendict()
    gpu_image: str
    cpu_image: str | None = None
    compose_options: Mapping[str, object]  # Additional keys for its Compose service.


# By the value of --runtime. The first row for a model format is the default for that format.
RUNTIMES: Mapping[str, RuntimeSpec] = frozendict(
    {
        "llama.cpp": RuntimeSpec(
            program=("llama-server",),
            argument_templates=(
                "-m {model} --alias {id}",
                # With -np, -c is divided between the slots. Otherwise they share one pool.
                "-c {total_context} -np {slots}",
                # Without -ngl, llama.cpp offloads the layers that fit, also to Metal or Vulkan.
                "-ngl {gpu_layers}",
                "--jinja --metrics",
            ),
            model_format="gguf",
            working_mib=1024,
            splits_layers=True,
            is_embedded=True,
            gpu_image="ghcr.io/ggml-org/llama.cpp:server-cuda-b9994",
            cpu_image="ghcr.io/ggml-org/llama.cpp:server-b9994",
            # The image's built-in health check uses another port.
            compose_options={"healthcheck": {"disable": True}},
        ),
        "vllm": RuntimeSpec(
            program=("vllm", "serve"),
            argument_templates=(
                "{model} --served-model-name {id}",
                "--max-model-len {context} --max-num-seqs {slots}",
                "--tensor-parallel-size {gpu_count}",
                "--gpu-memory-utilization {memory_fraction}",
                "--enable-prompt-tokens-details",
                "--enable-auto-tool-choice --tool-call-parser {tool_parser}",
                "--reasoning-parser {reasoning_parser}",
            ),
            model_format="safetensors",
            working_mib=3072,
            tool_parsers={
                "harmony": "openai",
                "glm": "glm45",
                "qwen-xml": "qwen3_coder",
                "mistral": "mistral",
                "hermes": "hermes",
                "llama3": "llama3_json",
            },
            reasoning_parsers={"qwen3": "qwen3", "glm4": "glm45", "gpt_oss": "openai_gptoss"},
            gpu_image="vllm/vllm-openai:v0.36.0",
            compose_options={"entrypoint": ["vllm", "serve"], "shm_size": "16gb"},
        ),
        "sglang": RuntimeSpec(
            program=("sglang", "serve"),
            argument_templates=(
                "--model-path {model} --served-model-name {id}",
                "--context-length {context} --max-running-requests {slots}",
                "--tp-size {gpu_count}",
                "--mem-fraction-static {memory_fraction}",
                "--enable-cache-report --enable-metrics",
                "--tool-call-parser {tool_parser}",
                "--reasoning-parser {reasoning_parser}",
            ),
            model_format="safetensors",
            working_mib=3072,
            # SGLang's fraction covers only weights and KV cache; vLLM's includes working memory.
            memory_fraction_excluded_mib=2048,
            tool_parsers={
                "harmony": "gpt-oss",
                "glm": "glm",
                "qwen-xml": "qwen3_coder",
                "mistral": "mistral",
                "hermes": "qwen",
                "llama3": "llama3",
            },
            reasoning_parsers={"qwen3": "qwen3", "glm4": "glm45", "gpt_oss": "gpt-oss"},
            gpu_image="lmsysorg/sglang:v1.0.1",
            compose_options={"entrypoint": ["sglang", "serve"], "shm_size": "16gb"},
        ),
    }
)
