import json

import pytest

from anvil.config.loader import load_config, parse_config
from anvil.errors.api import ApiError
from anvil.errors.config import ConfigError
from anvil.media import workflows
from tests.media.base import GRAPH, WORKFLOWS_DIRECTORY, build_media_toml

LOADER_NODES = {
    "4": {"class_type": "Loader", "inputs": {"ckpt_name": "sdxl.safetensors", "cfg": 8}},
    "5": {"class_type": "LoadImage", "inputs": {"image": "example.png"}},
}


@pytest.fixture
def configure(tmp_path):
    def load_media_config(extra="", graph=None, media=""):
        text = build_media_toml(tmp_path, "http://127.0.0.1:1", workflow=extra, media=media)
        (tmp_path / "graph.json").write_bytes(graph or json.dumps(GRAPH | LOADER_NODES).encode())
        return parse_config(text, tmp_path / "anvil.toml").media

    return load_media_config


def test_the_shipped_example_loads():
    [workflow] = load_config(WORKFLOWS_DIRECTORY / "example.toml").media.workflows
    assert [node["class_type"] for node in workflow.nodes.values()] == ["EmptyImage", "SaveImage"]


@pytest.mark.parametrize(
    ("parameter", "expected_message"),
    [
        ('kind = "string", bind = ["7.text"]', r"no node 7; it has 1 \(EmptyImage\)"),
        ('kind = "number", bind = ["4.cgf"]', "node 4 has no input cgf"),
        ('kind = "string", bind = ["2.images"]', "wired to another node"),
        ('kind = "string", bind = ["4.ckpt_name"]', "callers are not allowed to choose"),
        ('kind = "string", bind = ["2.filename_prefix"]', "callers are not allowed to choose"),
        ('kind = "string", bind = ["5.image"]', "callers may use in enum"),
        ('kind = "string", bind = ["4.cfg"]', "of kind integer or number"),
        ('kind = "string", bind = ["6.text"]', r"same as .*prompt.bind\[0\]"),
        ('kind = "string", bind = ["text"]', 'such as "6.text"'),
        ('kind = "string", bind = []', "at least one"),
        ('kind = "number", bind = ["4.cfg"], maximum = 9, default = 10', "default: must be a num"),
        ('kind = "number", bind = ["4.cfg"], enum = ["a"]', r"enum\[0\]: must be a number"),
        ('kind = "number", bind = ["4.cfg"], minimum = 2, maximum = 1', "above the maximum"),
        ('kind = "boolean", bind = ["4.cfg"], minimum = 2', "only numbers take"),
    ],
)
def test_an_invalid_parameter_is_rejected(configure, parameter, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        configure(f"parameters.extra = {{ {parameter} }}")


@pytest.mark.parametrize(
    ("graph", "expected_message"),
    [
        (b'{"nodes": [], "links": []}', r"editor's format.*Export \(API\)"),
        (b'{"prompt": {"1": {}}}', "'prompt' is not a node"),
        (b'{"1": {"inputs": {}}}', "missing custom node"),
        (b"\x89PNG\r\n", "not valid JSON"),
        (b'{"1": NaN}', "not a finite number"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "holds no nodes"),
        (b" " * 3_000_000, "larger than 2 MiB"),
        (json.dumps({"1": GRAPH["1"], "6": GRAPH["6"]}).encode(), r"output_nodes\[0\].*no node 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_graph_is_rejected_with_the_reason(configure, graph, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        configure(graph=graph)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_graph_with_a_bom_and_crlf_line_endings_is_decoded(configure, encoding):
    content = json.dumps(GRAPH, indent=2).replace("\n", "\r\n").encode(encoding)
    assert configure(graph=content).workflows[0].nodes == GRAPH


def build_workflow_toml(name="image.blank", version="v2", service="comfy", graph="graph.json"):
    return (
        f'[[media.workflows]]\nid = "{name}"\nversion = "{version}"\nservice = "{service}"\n'
        f'graph = "{graph}"\noutput_nodes = ["2"]\n'
    )


ALIAS_TOML = """
[[router.tiers]]
id = "local"
base_url = "http://127.0.0.1:1/v1"
metadata_source = "upstream"
[router.model_routes]
image.blank = "local"
"""


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"extra": build_workflow_toml("Image.Blank", "v1")}, "is the same as"),
        ({"extra": build_workflow_toml(service="comfi")}, "did you mean comfy"),
        ({"extra": build_workflow_toml(graph="absent.json")}, "absent.json cannot be read"),
        ({"extra": ALIAS_TOML}, "is also an alias"),
        ({"media": "max_running.gpu2 = 2"}, "did you mean gpu1"),
    ],
)
def test_duplicate_and_unknown_names_are_rejected(configure, settings, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        configure(**settings)


def test_a_version_is_required_only_if_there_are_several(configure):
    assert workflows.find_workflow(configure().workflows, " Image.Blank", None).version == "v1"
    versions = configure(build_workflow_toml()).workflows
    assert workflows.find_workflow(versions, "image.blank", "v2").version == "v2"
    with pytest.raises(ApiError, match="v1, v2"):
        workflows.find_workflow(versions, "image.blank", None)


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            {"width": value}
            for value in (65, -(2**53), 1.5, True, "8", None, [8], float("nan"), 10**400)
        ),
        {"height": 2**53},
        {"prompt": "x" * 41},
        {"prompt": ["1", 0]},
        {"widht": 8},
    ],
)
def test_a_value_of_the_wrong_type_or_size_is_rejected(configure, arguments):
    with pytest.raises(ApiError, match=next(iter(arguments))):
        workflows.resolve_parameters(configure().workflows[0], arguments)


def test_a_parameter_without_a_default_is_required(configure):
    [workflow] = configure(
        'parameters.cfg = { kind = "number", enum = [1, 7.5], bind = ["4.cfg"] }'
    ).workflows
    assert workflows.describe_workflow(workflow)["parameters"]["required"] == ["cfg"]
    with pytest.raises(ApiError, match="cfg is required"):
        workflows.resolve_parameters(workflow, {})
    with pytest.raises(ApiError, match=r"cfg must be one of 1, 7\.5"):
        workflows.resolve_parameters(workflow, {"cfg": 2})


def test_values_are_bound_to_a_copy_of_the_graph_without_interpolation(configure):
    [workflow] = configure().workflows
    values = workflows.resolve_parameters(workflow, {"prompt": '"}, "9": {', "width": 16.0})
    graph = json.loads(workflows.render_graph(workflow, values, "job_1"))
    assert graph["6"]["inputs"] == {"text": '"}, "9": {'}
    assert repr(graph["1"]["inputs"]["width"]) == "16"
    assert graph["2"]["inputs"]["filename_prefix"] == "anvil_job_1"
    assert workflow.nodes == GRAPH | LOADER_NODES
