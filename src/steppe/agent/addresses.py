"""Where an agent listens, and which addresses it gives out."""

import ipaddress
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from steppe.errors import Invalid
from steppe.specs.agent_config import AgentConfig

LOOPBACK = "127.0.0.1"
_TEMPLATE = re.compile(r"\{\{(.*?)\}\}")
_INTERFACE_IP = re.compile(r'GetInterfaceIP\s+["`]([^"`]+)["`]')


@dataclass(frozen=True)
class Endpoint:
    hosts: tuple[str, ...]
    port: int
    advertise: str
    guarded: bool  # By ACLs or by mutual TLS.

    @property
    def exposed(self) -> bool:
        return not all(_is_loopback(host) for host in self.hosts)

    def local_address(self, port: int) -> str:
        """How this machine reaches it."""
        return join(LOOPBACK if self.hosts[0] == "0.0.0.0" else "::1" if self.hosts[0] == "::" else self.hosts[0], port)

    def public_address(self, port: int) -> str:
        """How others reach it."""
        if not self.advertise:
            host = self.hosts[0]
            return join(next(_own_ips(private=True), LOOPBACK) if host in ("0.0.0.0", "::") else host, port)
        has_port = re.fullmatch(r"(\[.*\]|[^:]*):\d+", self.advertise)
        return self.advertise if has_port else join(self.advertise.strip("[]"), port)


def http_endpoint(config: AgentConfig) -> Endpoint:
    guarded = config.acl.enabled or (config.tls.http and config.tls.verify_https_client)
    return _endpoint(config.addresses.http or config.bind_addr, config.ports.http, config.advertise.http, guarded)


def rpc_endpoint(config: AgentConfig) -> Endpoint:
    guarded = config.acl.enabled or config.tls.rpc
    return _endpoint(config.addresses.rpc or config.bind_addr, config.ports.rpc, config.advertise.rpc, guarded)


def dns_endpoint(config: AgentConfig) -> Endpoint:
    """DNS asks for no token, so it does not follow `bind_addr`."""
    return _endpoint(config.dns.address, config.dns.port, "", guarded=False)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _endpoint(bind: str, port: int, advertise: str, guarded: bool) -> Endpoint:
    if not 0 <= port <= 65535:
        raise Invalid(f"{port} is not a port: `ports` takes numbers from 0 to 65535")
    default = "0.0.0.0" if guarded else LOOPBACK
    hosts = _expand(bind).split() or [default]
    unique = tuple(dict.fromkeys(host.strip("[]") for host in hosts))
    return Endpoint(unique, port, _expand(advertise).strip(), guarded)


def _expand(text: str) -> str:
    return _TEMPLATE.sub(lambda template: _evaluate(template[1].strip()), text)


def _evaluate(call: str) -> str:
    if call in ("GetPrivateIP", "GetPublicIP"):
        found = _own_ips(private=call == "GetPrivateIP")
    elif named := _INTERFACE_IP.fullmatch(call):
        found = (ip for interface, ip in _interface_ips() if interface == named[1])
    else:
        raise Invalid(
            f"the address template {{{{ {call} }}}} is not supported; "
            'use an address, GetPrivateIP, GetPublicIP or GetInterfaceIP "NAME"'
        )
    if (ip := next(found, None)) is None:
        raise Invalid(f"the address template {{{{ {call} }}}} matches no address of this machine")
    return ip


def _own_ips(*, private: bool) -> Iterator[str]:
    for _, text in _interface_ips():
        ip = ipaddress.ip_address(text)
        if not (ip.is_loopback or ip.is_link_local) and ip.is_global != private:
            yield text


def _interface_ips() -> Iterator[tuple[str, str]]:
    import psutil  # Only a few settings need it, and it takes time to load.

    for interface, addresses in psutil.net_if_addrs().items():
        yield from ((interface, address.address) for address in addresses if address.family == socket.AF_INET)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
