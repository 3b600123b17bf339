"""Functions on CIDR prefixes."""

import ipaddress

from steppe.errors import Invalid
from steppe.hcl.functions.signature import Library
from steppe.hcl.source import quoted
from steppe.hcl.values import List, Value, to_integer, to_string

FUNCTIONS = Library()
_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def _prefix(value: Value) -> _Network:
    text = to_string(value)
    try:
        return ipaddress.ip_network(text if text.partition("/")[2].isdigit() else "", strict=False)
    except ValueError:
        raise Invalid(f'{quoted(text)} is not a CIDR prefix such as "10.0.0.0/16"') from None


def _subnet_size(network: _Network, new_bits: int) -> int:
    if not 0 <= new_bits <= network.max_prefixlen - network.prefixlen:
        raise Invalid(f"{network} cannot be extended by {new_bits} bits")
    return network.num_addresses >> new_bits


@FUNCTIONS.define("cidrhost", _prefix, to_integer, price=50)
def _cidrhost(network: _Network, host: int) -> Value:
    if not -network.num_addresses <= host < network.num_addresses:
        raise Invalid(f"{network} has no host number {host}")
    return str(network[host])


FUNCTIONS.define("cidrnetmask", _prefix, price=50)(lambda network: str(network.netmask))


@FUNCTIONS.define("cidrsubnet", _prefix, to_integer, to_integer, price=50)
def _cidrsubnet(network: _Network, new_bits: int, number: int) -> Value:
    size = _subnet_size(network, new_bits)
    if not 0 <= number < 1 << new_bits:
        raise Invalid(f"{new_bits} more bits leave no room for a subnet numbered {number}")
    return f"{network[number * size]}/{network.prefixlen + new_bits}"


@FUNCTIONS.define("cidrsubnets", _prefix, rest=to_integer, price=50, rate=32)
def _cidrsubnets(network: _Network, *extensions: int) -> Value:
    subnets, used = List(), 0
    for new_bits in extensions:
        size = _subnet_size(network, new_bits)
        start = used + -used % size
        used = start + size
        if new_bits == 0 or used > network.num_addresses:
            raise Invalid(f"{network} has no room for subnet {len(subnets) + 1}, of {new_bits} more bits")
        subnets.append(f"{network[start]}/{network.prefixlen + new_bits}")
    return subnets
