"""Commands that make and show certificates. They talk to no agent."""

import ipaddress
import os
from typing import TYPE_CHECKING

from steppe.cli import files, text
from steppe.cli.command import Call, command
from steppe.cli.flags import UsageError, number, option, switch
from steppe.errors import Invalid

if TYPE_CHECKING:
    from steppe.cli.certificates import Pair

_DOMAIN = option("domain", "NAME", "The cluster's domain. Agents look for the default, nomad.")
_SUBJECT_FLAGS = (
    "country",
    "province",
    "locality",
    "street-address",
    "postal-code",
    "organization",
    "organizational-unit",
)
_ROLES = ("server", "client", "cli")
_MAX_DAYS = 36_500


@command(
    "",
    option("common-name", "TEXT", "The authority's name. Default: Steppe Agent CA and its serial number."),
    number("days", "How long it is valid. Default: 1825."),
    _DOMAIN,
    switch("name-constraint", "Let it sign only for the domain and localhost."),
    option("additional-domain", "NAME", "With -name-constraint, another domain to sign for. May be repeated."),
    *(option(name, "TEXT", f"The {name.replace('-', ' ')} in its subject.") for name in _SUBJECT_FLAGS),
    examples=("", "-days 3650 -name-constraint"),
    local=True,
)
def create_authority(call: Call) -> None:
    """Writes nomad-agent-ca.pem and nomad-agent-ca-key.pem. Whoever holds the key can pass for any agent, so keep it
    off the cluster's machines."""
    from steppe.cli import certificates

    flags, domain = call.flags, _name(call, "domain", "nomad")
    if "additional-domain" in flags and not flags.on("name-constraint"):
        raise UsageError("-additional-domain needs -name-constraint")
    domains = [domain, "localhost", *flags.texts("additional-domain")] if flags.on("name-constraint") else []
    subject = {name: flags.text(name) for name in (*_SUBJECT_FLAGS, "common-name") if flags.text(name)}
    _save(call, "CA certificate", f"{domain}-agent-ca", certificates.new_authority(subject, _days(call, 1825), domains))


@command(
    "",
    switch("server", "Make a server's certificate."),
    switch("client", "Make a client's certificate."),
    switch("cli", "Make a certificate for people and programs that call the API."),
    option("additional-dnsname", "NAME", "A name besides the role's and localhost. May be repeated."),
    option("additional-ipaddress", "ADDRESS", "An address besides 127.0.0.1. May be repeated."),
    option("ca", "FILE", "The authority's certificate. Default: nomad-agent-ca.pem."),
    option("key", "FILE", "The authority's key. Default: nomad-agent-ca-key.pem."),
    number("days", "How long it is valid. Default: 365."),
    _DOMAIN,
    option("region", "NAME", "The agents' region. Default: global."),
    examples=("-server -additional-ipaddress 10.0.0.1", "-client", "-cli"),
    local=True,
)
def create_certificate(call: Call) -> None:
    """Writes REGION-ROLE-nomad.pem and REGION-ROLE-nomad-key.pem, for the name ROLE.REGION.nomad."""
    from steppe.cli import certificates

    flags, domain, region = call.flags, _name(call, "domain", "nomad"), _name(call, "region", "global")
    roles = [role for role in _ROLES if flags.on(role)]
    if len(roles) != 1:
        raise UsageError("Choose one of -server, -client and -cli")
    role = roles[0]
    try:
        given = [*(() if role == "cli" else ("127.0.0.1",)), *flags.texts("additional-ipaddress")]
        addresses = [ipaddress.ip_address(each) for each in dict.fromkeys(given)]
    except ValueError as error:
        raise UsageError(f"-additional-ipaddress: {error}") from None
    names = list(dict.fromkeys([f"{role}.{region}.{domain}", "localhost", *flags.texts("additional-dnsname")]))
    ca_file, key_file = flags.text("ca", f"{domain}-agent-ca.pem"), flags.text("key", f"{domain}-agent-ca-key.pem")
    pair = certificates.new_certificate(ca_file, key_file, names, addresses, _days(call, 365))
    call.out.say(f"==> Using CA file {ca_file} and CA key {key_file}")
    _save(call, f"{role.capitalize()} Certificate", f"{region}-{role}-{domain}", pair)
    if role == "server":
        call.out.warn("Warning: whoever holds a server's key can command every client. Copy it only to servers.")


@command("<file>", examples=("nomad-agent-ca.pem",), local=True)
def authority_info(call: Call) -> None:
    _show(call, "Permitted DNS Domains")


@command("<file>", examples=("global-server-nomad.pem",), local=True)
def certificate_info(call: Call) -> None:
    _show(call, "DNS Names", "IP Addresses")


def _show(call: Call, *lists: str) -> None:
    from steppe.cli import certificates

    facts, listed = certificates.describe(call.args[0])
    rows = facts | {name: f"[{' '.join(listed[name])}]" for name in lists}
    for name, value in rows.items():
        call.out.say(f"{name:{max(map(len, rows))}}  {text.harmless(value)}")


def _save(call: Call, what: str, stem: str, pair: "Pair") -> None:
    certificate_file, key_file = f"{stem}.pem", f"{stem}-key.pem"
    if os.path.lexists(certificate_file):
        raise Invalid(f'File "{certificate_file}" already exists. Move it away first.')
    files.write_new(key_file, pair.key, 0o600)
    files.write_new(certificate_file, pair.certificate, 0o644)
    call.out.say(f"==> {what} saved to: {certificate_file}\n==> {what} key saved to: {key_file}")


def _days(call: Call, default: int) -> int:
    days = call.flags.number("days")
    if days is not None and not 0 < days <= _MAX_DAYS:
        raise UsageError(f"-days must be from 1 to {_MAX_DAYS}")
    return days or default


def _name(call: Call, flag: str, default: str) -> str:
    name = call.flags.text(flag) or default
    if not (name.isascii() and all(char.isalnum() or char in "._-" for char in name)):
        raise UsageError(f"-{flag} takes letters, digits, dots and dashes")
    return name
