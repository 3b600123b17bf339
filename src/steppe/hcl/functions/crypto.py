"""Hashes, UUIDs and decryption."""

import functools
import hashlib
import uuid

from steppe.errors import Invalid
from steppe.hcl.functions.encoding import from_base64, from_utf8
from steppe.hcl.functions.signature import Library
from steppe.hcl.limits import MAX_STEPS
from steppe.hcl.values import Value, to_integer, to_string

FUNCTIONS = Library()
_MAX_BCRYPT_COST = 12
_MAX_BCRYPT_BYTES = 72
_MAX_KEY_LENGTH = 8000
_SLOW_CALL_STEPS = MAX_STEPS // 20
_NAMESPACES = {
    "dns": uuid.NAMESPACE_DNS,
    "url": uuid.NAMESPACE_URL,
    "oid": uuid.NAMESPACE_OID,
    "x500": uuid.NAMESPACE_X500,
}


def _digest(algorithm: str, text: str) -> Value:
    return hashlib.new(algorithm, text.encode(), usedforsecurity=False).hexdigest()


for _algorithm in ("md5", "sha1", "sha256", "sha512"):
    FUNCTIONS.define(_algorithm, to_string)(functools.partial(_digest, _algorithm))
FUNCTIONS.define("uuidv4")(lambda: str(uuid.uuid4()))


@FUNCTIONS.define("uuidv5", to_string, to_string)
def _uuidv5(namespace: str, name: str) -> Value:
    try:
        return str(uuid.uuid5(_NAMESPACES.get(namespace) or uuid.UUID(namespace), name))
    except ValueError:
        raise Invalid("the namespace must be dns, url, oid, x500 or a UUID") from None


@FUNCTIONS.define("bcrypt", to_string, rest=to_integer, price=_SLOW_CALL_STEPS)
def _bcrypt(text: str, *costs: int) -> Value:
    import bcrypt

    cost = costs[0] if costs and costs[0] >= 4 else 10
    if len(costs) > 1 or cost > _MAX_BCRYPT_COST:
        raise Invalid(f"it takes one cost, of at most {_MAX_BCRYPT_COST}")
    if len(text.encode()) > _MAX_BCRYPT_BYTES:
        raise Invalid(f"the text is longer than {_MAX_BCRYPT_BYTES} bytes")
    return bcrypt.hashpw(text.encode(), bcrypt.gensalt(cost, prefix=b"2a")).decode()


@FUNCTIONS.define("rsadecrypt", to_string, to_string, price=_SLOW_CALL_STEPS)
def _rsadecrypt(ciphertext: str, pem: str) -> Value:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import padding, rsa

    try:
        key = serialization.load_pem_private_key(pem.encode(), None) if len(pem) <= _MAX_KEY_LENGTH else None
        if isinstance(key, rsa.RSAPrivateKey):
            return from_utf8(key.decrypt(from_base64(ciphertext), padding.PKCS1v15()))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise Invalid("the key must be the matching RSA private key, of at most 8192 bits, in PEM form without a password")
