"""The cryptography of the keyring: AES-256-GCM for secrets, and RSA for identities."""

import secrets
from typing import cast

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from steppe.errors import SteppeError
from steppe.model.keys import KeyState, RingKey
from steppe.server.keyring.root import KEY_BYTES, fingerprint

_NONCE_BYTES = 12
_DER = serialization.Encoding.DER


def encrypt(secret: bytes, plain: bytes, purpose: str) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(secret).encrypt(nonce, plain, purpose.encode())


def decrypt(secret: bytes, data: bytes, purpose: str) -> bytes:
    try:
        return AESGCM(secret).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], purpose.encode())
    except (InvalidTag, ValueError):
        raise SteppeError(f"the stored {purpose} cannot be decrypted: it was damaged or moved") from None


def generate(key_id: str, root: bytes) -> RingKey:
    """Takes a tenth of a second or so."""
    signer = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    private = signer.private_bytes(_DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return RingKey(
        key_id,
        KeyState.PREPUBLISHED,
        fingerprint(root),
        wrapped_cipher=encrypt(root, secrets.token_bytes(KEY_BYTES), f"key/{key_id}/cipher"),
        wrapped_signer=encrypt(root, private, f"key/{key_id}/signer"),
        public_key=signer.public_key().public_bytes(_DER, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def unwrap_cipher(key: RingKey, root: bytes) -> bytes:
    return decrypt(root, key.wrapped_cipher, f"key/{key.id}/cipher")


def unwrap_signer(key: RingKey, root: bytes) -> rsa.RSAPrivateKey:
    private = decrypt(root, key.wrapped_signer, f"key/{key.id}/signer")
    # The check is slow, and decryption has just proved that this is the key that we made.
    loaded = serialization.load_der_private_key(private, None, unsafe_skip_rsa_key_validation=True)
    return cast(rsa.RSAPrivateKey, loaded)


def public_key(key: RingKey) -> rsa.RSAPublicKey:
    return cast(rsa.RSAPublicKey, serialization.load_der_public_key(key.public_key))
