import tempfile
from pathlib import Path

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.threads import deferToThreadPool
from twisted.python.threadpool import ThreadPool

from anvil.config.loader import load_config, parse_config
from anvil.config.sections.serves import RecipeConfig
from anvil.provisioning.doctor import machine, network
from anvil.testing.gateway import GatewayTestCase, build_single_tier_config
from anvil.testing.llamacpp import FakeLlama, Response
from tests.cli.user_environment import UserEnvironment

UPSTREAM_TOML = 'metadata_source = "upstream"'
OTHER_MODEL_TOML = 'context_limit = 131072\nmodel = "other"\n'


def format_issues(findings):
    issues = [finding for finding in findings if finding.level != "ok"]
    assert all(finding.remedy for finding in issues)
    return [f"{finding.level}: {finding.message} {finding.remedy}" for finding in issues]


async def check_tier(fake, settings):
    text = f'[[router.tiers]]\nid = "t"\nbase_url = "{fake.base_url}"\n{settings}'
    return format_issues(await network.check_tiers(reactor, parse_config(text, "a.toml")))


async def get_port_levels(llama, listen):
    config = parse_config(build_single_tier_config(llama, server=f'listen = "{listen}"'), "a.toml")
    return [finding.level for finding in await network.check_ports(reactor, config)]


class DoctorNetworkTests(GatewayTestCase):
    async def test_a_healthy_tier_has_no_issue_and_receives_no_inference(self):
        llama = self.start_fake_llama(slots=2)
        assert await check_tier(llama, UPSTREAM_TOML) == []
        assert llama.requests == []

    async def test_a_stopped_engine_fails(self):
        llama = self.start_fake_llama()
        await llama.stop()
        (issue,) = await check_tier(llama, "context_limit = 8")
        assert "Start its engine" in issue

    async def test_a_free_port_passes(self):
        assert await get_port_levels(self.start_fake_llama(), "127.0.0.1:0") == ["ok"]

    async def test_a_port_used_by_anvil_passes(self):
        llama = self.start_fake_llama()
        gateway = self.start_gateway(build_single_tier_config(llama))
        assert await get_port_levels(llama, gateway.url.removeprefix("http://")) == ["ok"]

    async def test_a_port_used_by_another_program_fails(self):
        llama = self.start_fake_llama()
        assert await get_port_levels(llama, f"127.0.0.1:{llama.port}") == ["fail"]

    async def test_doctor_passes_the_config_that_init_writes(self):
        user_environment = UserEnvironment(Path(self.enterContext(tempfile.TemporaryDirectory())))
        thread_pool = ThreadPool(1, 1)
        thread_pool.start()
        self.addCleanup(thread_pool.stop)
        llama = self.start_fake_llama(slots=1)
        await deferToThreadPool(
            reactor, thread_pool, user_environment.run_command, "init", "--search", llama.url
        )
        assert load_config(user_environment.config_path).router.model_routes == {
            "llm.primary": "local"
        }
        user_environment.config_path.write_text(
            '[server]\nlisten = "127.0.0.1:0"\n' + user_environment.config_path.read_text()
        )
        report = await deferToThreadPool(
            reactor, thread_pool, user_environment.run_json_command, "doctor"
        )
        assert report["passed"]
        assert report["findings"][-1]["message"] == "serves fake, with a context of 131072"


@pytest.mark.parametrize(
    ("engine_settings", "tier_toml", "expected_level", "expected_text"),
    [
        ({"slots": 4}, UPSTREAM_TOML, "warn", "without -np"),
        ({"context": 4096}, UPSTREAM_TOML, "warn", "small for a coding harness"),
        ({"loading": True}, UPSTREAM_TOML, "fail", "Wait for the engine"),
        ({"api_key": "k"}, UPSTREAM_TOML, "fail", "auth_env"),
        ({"other_models": ["b"]}, UPSTREAM_TOML, "fail", "set model and context_limit"),
        ({}, "context_limit = 200000", "warn", "Set context_limit = 131072"),
        ({}, OTHER_MODEL_TOML, "warn", "its engine lists fake"),
        ({}, OTHER_MODEL_TOML + "model_identity = true", "fail", "does not list the tier's model"),
        ({}, UPSTREAM_TOML + '\nhealth_path = "/none"', "fail", "Correct health_path"),
        ({}, OTHER_MODEL_TOML + 'privacy = "cloud"\nauth_env = "NO_SUCH"', "fail", "Set NO_SUCH"),
        # With `model` set, a listing is optional, but the health check is not.
        ({"other_models": ["b"]}, OTHER_MODEL_TOML, "warn", "Set the tier's model"),
        ({"overrides": {"/v1/models": Response(404, {})}}, OTHER_MODEL_TOML, "warn", "base_url"),
        ({}, OTHER_MODEL_TOML + 'health_path = "/none"', "fail", "Correct health_path"),
    ],
)
@ensureDeferred
async def test_each_tier_issue_has_a_remedy(
    engine_settings, tier_toml, expected_level, expected_text
):
    llama = FakeLlama(**{"slots": 1} | engine_settings).start()
    try:
        (issue,) = await check_tier(llama, tier_toml)
    finally:
        await llama.stop()
    assert issue.startswith(expected_level), issue
    assert expected_text in issue


@pytest.fixture
def user_environment(tmp_path, monkeypatch):
    environment = UserEnvironment(tmp_path)
    monkeypatch.setenv("PATH", environment.variables["PATH"])
    return environment


def test_without_a_config_the_machine_is_still_checked(user_environment):
    user_environment.simulate_gpus(24, driver="535.1")
    output = user_environment.run_command("doctor", expected_status=1).stdout
    assert "fail  config: no such file" in output
    assert "Update the driver" in output


def test_a_configured_gpu_that_is_missing_fails(user_environment):
    user_environment.simulate_gpus(24)
    config = parse_config('[[serves.gpus]]\nid = "g"\nuuid = "GPU-gone"', "a.toml")
    (issue,) = format_issues(machine.check_gpus(config))
    assert issue.startswith("fail: GPU-gone is not in this machine")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exit 1", "Compose plugin"),
        ('[ "$1" = compose ]', "Start Docker"),
        ("echo runc", "NVIDIA Container Toolkit"),
        ("echo nvidia", None),
    ],
)
def test_each_docker_issue_has_a_remedy(user_environment, script, expected):
    user_environment.simulate_gpus(24)
    user_environment.install_program("docker", script)
    issues = format_issues([machine.check_docker()])
    assert [expected in issue for issue in issues] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "share one pool"),
        ("-np -1", "share one pool"),
        ("-np 4 -kvu", "share one pool"),
        ("-np 1 -m gone.gguf", "gone.gguf cannot be read"),
        ("--parallel 4", None),
    ],
)
def test_llama_recipe_issues_are_reported(user_environment, arguments, expected):
    user_environment.install_program("llama-server")
    recipe = RecipeConfig(id="r", command=("llama-server", *arguments.split()))
    issues = format_issues(machine.check_recipes([recipe], user_environment.home_directory))
    assert [expected in issue for issue in issues] == [True] * bool(expected)


def test_a_missing_program_and_an_unwritable_directory_fail(user_environment):
    recipe = RecipeConfig(id="r", command=("vllm",))
    (issue,) = format_issues(machine.check_recipes([recipe], user_environment.home_directory))
    assert "vllm was not found" in issue
    path_below_file = user_environment.install_program("file") / "state"
    assert machine.check_directory("state_dir", path_below_file).level == "fail"


def test_only_paths_on_windows_drives_are_reported():
    mounts = (
        "/dev/sdc / ext4 rw 0 0\n"
        "D:\\134 /mnt/my\\040disk 9p rw,aname=drvfs;path=D:\\ 0 0\n"
        "/dev/sdd /mnt/my\\040disk/linux ext4 rw 0 0\n"
    )
    paths = map(Path, ("/mnt/my disk/m.gguf", "/mnt/my disk/linux/m.gguf", "/home/m.gguf"))
    assert [
        finding.message.split(" is ")[0] for finding in machine.check_mounts(paths, mounts)
    ] == ["/mnt/my disk/m.gguf"]
