"""Twisted client endpoints for HTTP and HTTPS servers."""

from pathlib import Path

from twisted.internet.abstract import isIPAddress, isIPv6Address
from twisted.internet.endpoints import (
    HostnameEndpoint,
    TCP4ClientEndpoint,
    TCP6ClientEndpoint,
    wrapClientTLS,
)
from twisted.internet.interfaces import IOpenSSLClientConnectionCreator, IStreamClientEndpoint
lazy from cryptography.x509 import load_pem_x509_certificates
lazy from OpenSSL.crypto import X509
lazy from twisted.internet import ssl

from anvil.clocks import Reactor

CONNECT_TIMEOUT_S = 10


def create_client_endpoint(
    reactor: Reactor, scheme: str, host: str, port: int | None, ca_file: Path | None = None
) -> IStreamClientEndpoint:
    """Return an endpoint that connects to `host`.

    For https, the certificate must match `host` and chain to `ca_file`, or to the system's roots if
    `ca_file` is None.
    """
    port = port or (443 if scheme == "https" else 80)
    endpoint: IStreamClientEndpoint
    # HostnameEndpoint would resolve even a literal address, in a thread.
    if isIPAddress(host):
        endpoint = TCP4ClientEndpoint(reactor, host, port, CONNECT_TIMEOUT_S)
    elif isIPv6Address(host):
        endpoint = TCP6ClientEndpoint(reactor, host, port, CONNECT_TIMEOUT_S)
    else:
        endpoint = HostnameEndpoint(reactor, host, port, CONNECT_TIMEOUT_S)
    if scheme == "https":
        endpoint = wrapClientTLS(_create_tls_options(host, ca_file), endpoint)
    return endpoint


def _create_tls_options(host: str, ca_file: Path | None) -> IOpenSSLClientConnectionCreator:
    if ca_file is None:
        return ssl.optionsForClientTLS(host)
    roots = load_pem_x509_certificates(ca_file.read_bytes())
    certificates = [ssl.Certificate(X509.from_cryptography(root)) for root in roots]
    return ssl.optionsForClientTLS(host, ssl.trustRootFromCertificates(certificates))
