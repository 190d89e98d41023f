"""Installation of the real clients, at pinned versions, in anvil's cache directory."""

import os
import shutil
import subprocess
import sys

from anvil.models.cache import get_cache_directory

NODE_MAJOR_VERSION = 26
# Native addons are built for one major version of Node.js.
INSTALL_ROOT = get_cache_directory() / "harnesses" / f"node-{NODE_MAJOR_VERSION}"
NODE_BIN_DIRECTORY = INSTALL_ROOT / "bin"
AIDER_PYTHON_VERSIONS = ("3.12", "3.11", "3.10")  # aider-chat requires Python >=3.10,<3.13.
PACKAGES = {
    "claude": ("@anthropic-ai/claude-code", "2.1.358"),
    "codex": ("@openai/codex", "0.177.4"),
    "aider": ("aider-chat", "0.86.2"),
    "pi": ("@earendil-works/pi-coding-agent", "1.11.0"),
    "opencode": ("opencode-ai", "1.19.5"),
    "openclaw": ("openclaw", "2026.9.6"),
    "cline": ("cline", "3.0.76"),
    "continue": ("@continuedev/cli", "1.5.47"),
}


def get_install_directory(name):
    return INSTALL_ROOT / f"{name}-{PACKAGES[name][1]}"


def get_bin_directory(name):
    return get_install_directory(name) / ("bin" if name == "aider" else "node_modules/.bin")


def create_node_symlink():
    """Symlink the `node` on PATH into `NODE_BIN_DIRECTORY`. Exit if it has another major version.

    The clients get that directory on their PATH, and so no other program installed beside `node`.
    """
    if not shutil.which("node"):
        sys.exit(f"The harness tests require Node.js {NODE_MAJOR_VERSION}, but no node is on PATH.")
    # `execPath` bypasses a version manager's shim, which would fail in an empty environment.
    command = ["node", "--print", "`${process.versions.node} ${process.execPath}`"]
    version, executable = subprocess.check_output(command, text=True).strip().split(" ", 1)
    if not version.startswith(f"{NODE_MAJOR_VERSION}."):
        sys.exit(f"The harness tests require Node.js {NODE_MAJOR_VERSION}, but node is {version}.")
    NODE_BIN_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (NODE_BIN_DIRECTORY / "node").unlink(missing_ok=True)
    (NODE_BIN_DIRECTORY / "node").symlink_to(executable)


def find_aider_python():
    """Return the path of the newest interpreter on PATH that Aider supports, or exit."""
    for version in AIDER_PYTHON_VERSIONS:
        if executable := shutil.which(f"python{version}"):
            process = subprocess.run(
                [executable, "-c", "import sys; print(sys.executable)"],
                # A pyenv shim would otherwise use the project's `.python-version`, and fail.
                env=os.environ | {"PYENV_VERSION": version},
                capture_output=True,
                text=True,
            )
            if process.returncode == 0:
                return process.stdout.strip()
    names = ", ".join(f"python{version}" for version in AIDER_PYTHON_VERSIONS)
    sys.exit(f"Aider requires one of these interpreters on PATH: {names}.")


def install_package(name):
    (package, version), directory = PACKAGES[name], get_install_directory(name)
    if (directory / "installed").exists():
        return
    print(f"Installing {package} {version} in {directory}", flush=True)
    directory.mkdir(parents=True, exist_ok=True)
    if name == "aider":
        subprocess.run([find_aider_python(), "-m", "venv", "--clear", directory], check=True)
        command = [directory / "bin/python", "-m", "pip", "install", "-q", f"{package}=={version}"]
    else:
        command = ["npm", "install", "--prefix", directory, "--no-audit", f"{package}@{version}"]
    subprocess.run(command, check=True)
    (directory / "installed").touch()
