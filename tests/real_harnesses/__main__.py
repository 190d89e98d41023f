"""Install the clients, then run pytest in a network namespace with only loopback. Linux only.

The PID namespace terminates any daemons that the clients leave running.
"""

import os
import sys
from pathlib import Path

from tests.real_harnesses.installer import PACKAGES, create_node_symlink, install_package

create_node_symlink()
for name in PACKAGES:
    install_package(name)

unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
with_loopback = ["sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"; exit', "sh"]
pytest = [sys.executable, "-m", "pytest", str(Path(__file__).parent), *sys.argv[1:]]
os.execvp("unshare", [*unshare, *with_loopback, *pytest])
