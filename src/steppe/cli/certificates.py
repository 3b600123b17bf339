"""X.509 certificates for a cluster, with P-256 keys."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from steppe.cli import files
from steppe.errors import Invalid

Signer = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

_CLOCK_SKEW = timedelta(minutes=5)
_SUBJECT_PARTS = {
    "country": NameOID.COUNTRY_NAME,
    "province": NameOID.STATE_OR_PROVINCE_NAME,
    "locality": NameOID.LOCALITY_NAME,
    "street-address": NameOID.STREET_ADDRESS,
    "postal-code": NameOID.POSTAL_CODE,
    "organization": NameOID.ORGANIZATION_NAME,
    "organizational-unit": NameOID.ORGANIZATIONAL_UNIT_NAME,
    "common-name": NameOID.COMMON_NAME,
}


class Pair(NamedTuple):
    """Both as PEM."""

    certificate: str
    key: str


def new_authority(subject: Mapping[str, str], days: int, domains: Sequence[str]) -> Pair:
    """With `domains`, it can sign only for those."""
    key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number() >> 32
    with _refusing("Cannot make the authority"):
        parts = {**subject, "common-name": subject.get("common-name", f"Steppe Agent CA {serial}")}
        name = x509.Name([x509.NameAttribute(_SUBJECT_PARTS[part], value) for part, value in parts.items()])
        builder = _builder(name, name, key, serial, days, authority=True)
        if domains:
            builder = builder.add_extension(x509.NameConstraints([x509.DNSName(each) for each in domains], None), True)
        return _signed(builder, key, key)


def new_certificate(
    ca_file: str, key_file: str, names: Sequence[str], addresses: Sequence[IPv4Address | IPv6Address], days: int
) -> Pair:
    authority, key = _load(ca_file), ec.generate_private_key(ec.SECP256R1())
    with _refusing(f'"{key_file}" holds no usable key'):
        signer = serialization.load_pem_private_key(files.read_bytes(key_file), None)
    if not isinstance(signer, Signer) or signer.public_key() != authority.public_key():
        raise Invalid(f'"{key_file}" is not the ECDSA or RSA key of "{ca_file}"')
    extensions = [extension.value for extension in authority.extensions]
    if not any(isinstance(each, x509.BasicConstraints) and each.ca for each in extensions):
        raise Invalid(f'"{ca_file}" is not the certificate of an authority')
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    with _refusing("Cannot make the certificate"):
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, names[0])])
        builder = _builder(subject, authority.subject, key, x509.random_serial_number(), days, authority=False)
        others = x509.SubjectAlternativeName([*map(x509.DNSName, names), *map(x509.IPAddress, addresses)])
        builder = builder.add_extension(others, False).add_extension(uses, False)
        for own_id in (each for each in extensions if isinstance(each, x509.SubjectKeyIdentifier)):
            builder = builder.add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own_id), False
            )
        return _signed(builder, key, signer)


def describe(path: str) -> tuple[dict[str, str], dict[str, list[str]]]:
    """A certificate's single facts and its lists, by label."""
    certificate = _load(path)
    lists: dict[str, list[str]] = {"Permitted DNS Domains": [], "DNS Names": [], "IP Addresses": []}
    for each in (extension.value for extension in certificate.extensions):
        if isinstance(each, x509.NameConstraints):
            lists["Permitted DNS Domains"] = [str(name.value) for name in each.permitted_subtrees or ()]
        elif isinstance(each, x509.SubjectAlternativeName):
            lists["DNS Names"] = each.get_values_for_type(x509.DNSName)
            lists["IP Addresses"] = list(map(str, each.get_values_for_type(x509.IPAddress)))
    facts = {
        "Serial Number": str(certificate.serial_number),
        "Issuer CN": " ".join(str(n.value) for n in certificate.issuer.get_attributes_for_oid(NameOID.COMMON_NAME)),
        "Common Name": certificate.subject.rfc4514_string({NameOID.POSTAL_CODE: "POSTALCODE"}),
        "Expiry Date": f"{certificate.not_valid_after_utc:%Y-%m-%d %H:%M:%S} +0000 UTC",
    }
    return facts, lists


def _load(path: str) -> x509.Certificate:
    with _refusing(f'"{path}" holds no certificate'):
        return x509.load_pem_x509_certificate(files.read_bytes(path))


def _builder(
    subject: x509.Name, issuer: x509.Name, key: Signer, serial: int, days: int, *, authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), serial)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(authority, None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _signed(builder: x509.CertificateBuilder, key: Signer, signer: Signer) -> Pair:
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    certificate = builder.sign(signer, hashes.SHA256())
    return Pair(
        certificate.public_bytes(pem).decode(), key.private_bytes(pem, form, serialization.NoEncryption()).decode()
    )


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise Invalid(f"{what}: {error}") from None
