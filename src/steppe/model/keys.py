"""The keyring's keys, and what is encrypted under them."""

from enum import StrEnum

from steppe.model.record import Record


class Sealed(Record, frozen=True):
    """`data` is a nonce and AES-GCM ciphertext. It opens only for the purpose that it was sealed for."""

    key_id: str
    data: bytes


class KeyState(StrEnum):
    PREPUBLISHED = "prepublished"
    ACTIVE = "active"
    INACTIVE = "inactive"


class RingKey(Record, frozen=True):
    """A cipher and a signing key. Both are stored only wrapped by the root key, which `root_id` names."""

    id: str
    state: KeyState
    root_id: str
    wrapped_cipher: bytes
    wrapped_signer: bytes
    public_key: bytes  # DER.
    create_time_ns: int = 0
    publish_time_ns: int = 0  # When a prepublished key becomes the active one.
    retire_time_ns: int = 0
    create_index: int = 0
    modify_index: int = 0
