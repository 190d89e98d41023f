"""Parsing and classification of URLs, hosts and listen addresses, without DNS lookups."""

import re
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

PRIVATE_NETWORKS = tuple(
    map(ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"))
)
PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".ts.net")


def get_host(url: str) -> str:
    return (urlsplit(url).hostname or "").removesuffix(".")


def get_root_url(url: str) -> str:
    """Return `url` without trailing slashes and without a `/v1` suffix."""
    return url.rstrip("/").removesuffix("/v1")


def get_listen_scheme(listen: str) -> str:
    return "https" if listen.startswith(("ssl:", "tls:")) else "http"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_private(host: str) -> bool:
    """Return whether `host` is on loopback, a private network or a tailnet."""
    try:
        address = ip_address(host)
    except ValueError:
        # A name without a dot is a Compose service or a LAN host, but a number is an IP address.
        return host.endswith(PRIVATE_SUFFIXES) or bool(re.fullmatch(r"[a-z][\w-]*", host))
    return address.is_loopback or any(address in network for network in PRIVATE_NETWORKS)


def parse_host_and_port(listen: str) -> tuple[str, int] | None:
    """Parse `HOST:PORT` or `[IPV6]:PORT`. Return None otherwise, as for a Twisted endpoint."""
    match = re.fullmatch(
        r"(?:\[([0-9a-fA-F:.]+)\]|(?!(?:tcp6?|ssl):)([\w.-]+)):([0-9]{1,5})", listen
    )
    if match is None or int(match[3]) > 65535:
        return None
    return match[1] or match[2], int(match[3])
