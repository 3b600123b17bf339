"""A service's `connect` block: sidecars and gateways of Consul's service mesh."""

from steppe.hcl.schema import FreeBlock, Json, Nested, Schema
from steppe.specs.jobspec.kinds import (
    FLAG,
    MAP_BLOCK,
    MAYBE_COUNT,
    MAYBE_DURATION,
    NUMBER,
    PORT,
    PORTS,
    TEXT,
    TEXTS,
    many,
)
from steppe.specs.jobspec.placement import RESOURCES
from steppe.specs.jobspec.task_parts import IDENTITY, LOGS, VOLUME_MOUNT

_UPSTREAM = Schema(
    {
        "destination_name": TEXT,
        "destination_namespace": TEXT,
        "destination_peer": TEXT,
        "destination_partition": TEXT,
        "destination_type": TEXT,
        "datacenter": TEXT,
        "local_bind_port": NUMBER,
        "local_bind_address": TEXT,
        "local_bind_socket_path": TEXT,
        "local_bind_socket_mode": TEXT,
        "mesh_gateway": Nested(Schema({"mode": TEXT})),
        "config": FreeBlock(),
    }
)
_EXPOSED_PATH = Schema({"path": TEXT, "protocol": TEXT, "local_path_port": NUMBER, "listener_port": TEXT})
_TRANSPARENT_PROXY = Schema(
    {
        "uid": TEXT("UID"),
        "outbound_port": PORT,
        "exclude_inbound_ports": TEXTS,
        "exclude_outbound_ports": PORTS,
        "exclude_outbound_cidrs": TEXTS("ExcludeOutboundCIDRs"),
        "exclude_uids": TEXTS("ExcludeUIDs"),
        "no_dns": FLAG("NoDNS"),
    }
)
_PROXY = Schema(
    {
        "local_service_address": TEXT,
        "local_service_port": NUMBER,
        "expose": Nested(Schema({"path": many(_EXPOSED_PATH, "Paths")}, fixed={"Path": None})),
        "upstreams": many(_UPSTREAM),
        "transparent_proxy": Nested(_TRANSPARENT_PROXY),
        "config": FreeBlock(),
    },
    fixed={"ExposeConfig": None},
)
_SIDECAR_SERVICE = Schema(
    {
        "tags": TEXTS,
        "port": TEXT,
        "proxy": Nested(_PROXY),
        "disable_default_tcp_check": FLAG("DisableDefaultTCPCheck"),
        "meta": MAP_BLOCK,
    }
)
_SIDECAR_TASK = Schema(
    {
        "name": TEXT,
        "driver": TEXT,
        "user": TEXT,
        "config": FreeBlock(),
        "env": MAP_BLOCK,
        "meta": MAP_BLOCK,
        "resources": Nested(RESOURCES),
        "logs": Nested(LOGS, "LogConfig"),
        "kill_timeout": MAYBE_DURATION,
        "kill_signal": TEXT,
        "shutdown_delay": MAYBE_DURATION,
        "volume_mount": many(VOLUME_MOUNT, "VolumeMounts"),
        "identity": many(IDENTITY, "Identities"),
    }
)


def _index_bind_addresses(proxy: Json) -> None:
    if addresses := proxy["EnvoyGatewayBindAddresses"]:
        proxy["EnvoyGatewayBindAddresses"] = {address["Name"]: address for address in addresses}


_GATEWAY_PROXY = Schema(
    {
        "connect_timeout": MAYBE_DURATION,
        "envoy_gateway_bind_tagged_addresses": FLAG,
        "envoy_gateway_bind_addresses": many(Schema({"address": TEXT, "port": NUMBER}, label="Name")),
        "envoy_gateway_no_default_bind": FLAG,
        "envoy_dns_discovery_type": TEXT("EnvoyDNSDiscoveryType"),
        "config": FreeBlock(),
    },
    finish=_index_bind_addresses,
)
_GATEWAY_TLS = Schema(
    {
        "enabled": FLAG,
        "tls_min_version": TEXT("TLSMinVersion"),
        "tls_max_version": TEXT("TLSMaxVersion"),
        "cipher_suites": TEXTS,
        "sds": Nested(Schema({"cluster_name": TEXT, "cert_resource": TEXT}), "SDS"),
    }
)
_HEADER_CHANGES = Schema({"add": MAP_BLOCK, "set": MAP_BLOCK, "remove": TEXTS})
_INGRESS_SERVICE = Schema(
    {
        "name": TEXT,
        "hosts": TEXTS,
        "tls": Nested(_GATEWAY_TLS, "TLS"),
        "request_headers": Nested(_HEADER_CHANGES),
        "response_headers": Nested(_HEADER_CHANGES),
        "max_connections": MAYBE_COUNT,
        "max_pending_requests": MAYBE_COUNT,
        "max_concurrent_requests": MAYBE_COUNT,
    }
)
_LISTENER = Schema({"port": NUMBER, "protocol": TEXT, "service": many(_INGRESS_SERVICE, "Services")})
_LINKED_SERVICE = Schema(
    {"name": TEXT, "ca_file": TEXT("CAFile"), "cert_file": TEXT, "key_file": TEXT, "sni": TEXT("SNI")}
)
_GATEWAY = Schema(
    {
        "proxy": Nested(_GATEWAY_PROXY),
        "ingress": Nested(Schema({"tls": Nested(_GATEWAY_TLS, "TLS"), "listener": many(_LISTENER, "Listeners")})),
        "terminating": Nested(Schema({"service": many(_LINKED_SERVICE, "Services")})),
        "mesh": Nested(Schema({})),
    }
)

CONNECT = Schema(
    {
        "native": FLAG,
        "gateway": Nested(_GATEWAY),
        "sidecar_service": Nested(_SIDECAR_SERVICE),
        "sidecar_task": Nested(_SIDECAR_TASK),
    }
)
