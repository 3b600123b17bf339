"""The network of `mode = "bridge"`."""

from steppe.client.network.cni import TIMEOUT_S, Json
from steppe.client.supervisor.programs import run_program
from steppe.errors import Unavailable
from steppe.specs.agent_config import ClientConfig

# Nomad's names, so that an operator's firewall rules still apply, and both can hand out addresses on one bridge.
ADMIN_CHAIN = "NOMAD-ADMIN"
ADDRESS_FOLDER = "/var/run/cni"


def _subnets(client: ClientConfig) -> list[str]:
    return list(filter(None, [client.bridge_network_subnet, client.bridge_network_subnet_ipv6]))


def network(client: ClientConfig, address_folder: str) -> Json:
    subnets = _subnets(client)
    bridge = {
        "type": "bridge",
        "bridge": client.bridge_network_name,
        "ipMasq": True,
        "isGateway": True,
        "forceAddress": True,
        "hairpinMode": client.bridge_network_hairpin_mode,
        "ipam": {
            "type": "host-local",
            "ranges": [[{"subnet": subnet}] for subnet in subnets],
            "routes": [{"dst": "::/0" if ":" in subnet else "0.0.0.0/0"} for subnet in subnets],
            "dataDir": address_folder,
        },
    }
    firewall = {"type": "firewall", "backend": "iptables", "iptablesAdminChainName": ADMIN_CHAIN}
    port_map = {"type": "portmap", "capabilities": {"portMappings": True}, "snat": True}
    return {"name": client.bridge_network_name, "cniVersion": "0.4.0", "plugins": [bridge, firewall, port_map]}


async def admit_traffic(client: ClientConfig) -> None:
    """Lets mapped ports through where forwarding is off by default, as it is beside Docker."""
    for subnet in _subnets(client):
        iptables = ("ip6tables" if ":" in subnet else "iptables", "--wait")
        rule = (ADMIN_CHAIN, "-o", client.bridge_network_name, "-d", subnet, "-j", "ACCEPT")
        if (await run_program([*iptables, "-C", *rule], timeout_s=TIMEOUT_S)).code:
            await run_program([*iptables, "-N", ADMIN_CHAIN], timeout_s=TIMEOUT_S)  # Fails if the chain is there.
            if (outcome := await run_program([*iptables, "-A", *rule], timeout_s=TIMEOUT_S)).code:
                raise Unavailable(f"{iptables[0]} failed: {outcome.complaint}")
