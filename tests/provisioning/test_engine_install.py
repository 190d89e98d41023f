"""Installation of the engine, from a conda channel in a local directory."""

import hashlib
import io
import json
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from anvil.models.cache import InstallError, ignore_progress
from anvil.provisioning.engine_install import get_package_specs, install_engine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS has only one build variant")

BUILDS = {"cpu_0": [], "cuda129_0": ["__cuda >=12.9"]}


def publish_packages(channel, builds):
    (subdirectory := channel / "noarch").mkdir(parents=True)
    packages = {}
    for build, depends in builds.items():
        index = {"name": "llama.cpp", "version": "7", "build": build, "build_number": 0}
        index |= {"depends": depends, "subdir": "noarch"}
        files = {"info/index.json": json.dumps(index), "info/files": "bin/llama-server\n"}
        archive = subdirectory / f"llama.cpp-7-{build}.tar.bz2"
        with tarfile.open(archive, "w:bz2") as tar:
            for name, text in (files | {"bin/llama-server": build}).items():
                (entry := tarfile.TarInfo(name)).size = len(text)
                tar.addfile(entry, io.BytesIO(text.encode()))
        content = archive.read_bytes()
        checksums = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        packages[archive.name] = index | checksums
    (subdirectory / "repodata.json").write_text(json.dumps({"packages": packages}))


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "")
    locations = {"cache_directory": tmp_path / "cache", "channel": (tmp_path / "channel").as_uri()}
    return lambda on_progress=ignore_progress, **options: install_engine(
        on_progress, **locations, **options
    )


@pytest.mark.parametrize(
    ("cuda_version", "should_use_gpu", "build"),
    [
        ("", True, "cpu_0"),
        ("13.0", True, "cuda129_0"),
        ("13.0", False, "cpu_0"),
        ("11.8", True, "cpu_0"),
    ],
)
def test_the_build_matches_the_cuda_version(
    install, tmp_path, monkeypatch, cuda_version, should_use_gpu, build
):
    publish_packages(tmp_path / "channel", BUILDS)
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", cuda_version)
    engine = install(should_use_gpu=should_use_gpu)
    assert (engine.server_path.read_text(), engine.version, engine.build) == (build, "7", build)
    assert engine.is_gpu_build == (build != "cpu_0")


def test_macos_accepts_any_build():
    assert get_package_specs("darwin", None, should_use_gpu=True) == ("macos", ["llama.cpp"])


def test_concurrent_callers_share_one_install(install, tmp_path):
    publish_packages(tmp_path / "channel", BUILDS)
    reports = []
    with ThreadPoolExecutor(3) as executor:
        [engine] = set(executor.map(install, [lambda *report: reports.append(report)] * 3))
    assert engine.server_path.read_text() == "cpu_0"
    assert reports.count(("Installing llama.cpp", 0, None)) == 1


def test_an_interrupted_install_is_repeated(install, tmp_path):
    publish_packages(tmp_path / "channel", BUILDS)
    server = install().server_path
    server.unlink()
    (server.parents[1] / ".complete").unlink()
    assert install().server_path.read_text() == "cpu_0"


def test_a_channel_with_no_compatible_build_is_reported(install, tmp_path):
    publish_packages(tmp_path / "channel", {"cuda129_0": BUILDS["cuda129_0"]})
    with pytest.raises(InstallError, match=r"has no llama\.cpp for this machine"):
        install()


def test_an_unreadable_channel_is_reported(install):
    with pytest.raises(InstallError, match=r"Cannot install llama\.cpp from file:"):
        install()


def test_a_failed_download_can_be_retried(install, tmp_path):
    publish_packages(tmp_path / "channel", BUILDS)
    package = tmp_path / "channel/noarch/llama.cpp-7-cpu_0.tar.bz2"
    moved_package = package.replace(tmp_path / "away")
    with pytest.raises(InstallError, match="try again"):
        install()
    moved_package.replace(package)
    assert install().server_path.read_text() == "cpu_0"
