"""A CSI volume's secrets and mount flags, which are stored only encrypted."""

import msgspec

from steppe.model.record import replace
from steppe.model.volume import CsiVolume, Secrets, flags_purpose, secrets_purpose
from steppe.model.volume_attachment import Attachment
from steppe.server.keyring.service import Keyring

_encode = msgspec.msgpack.encode


async def sealed(keyring: Keyring, spec: CsiVolume) -> CsiVolume:
    """The volume as it is stored."""
    if not (spec.secrets.values or spec.mount_flags):
        return spec
    seal = await keyring.sealer()
    return replace(
        spec,
        secrets=Secrets(),
        mount_flags=(),
        sealed_secrets=seal(_encode(spec.secrets), secrets_purpose(spec.key)) if spec.secrets.values else None,
        sealed_flags=seal(_encode(spec.mount_flags), flags_purpose(spec.key)) if spec.mount_flags else None,
    )


def opened(keyring: Keyring, volume: CsiVolume) -> CsiVolume:
    """The volume as a plugin is told of it. It must never be stored."""
    if volume.sealed_secrets is not None:
        plain = keyring.unseal(volume.sealed_secrets, secrets_purpose(volume.key))
        volume = replace(volume, secrets=msgspec.msgpack.decode(plain, type=Secrets))
    return replace(volume, mount_flags=mount_flags(keyring, volume))


def mount_flags(keyring: Keyring, row: CsiVolume | Attachment) -> tuple[str, ...]:
    if row.mount_flags or row.sealed_flags is None:
        return row.mount_flags
    purpose = flags_purpose(row.volume_key if isinstance(row, Attachment) else row.key)
    return msgspec.msgpack.decode(keyring.unseal(row.sealed_flags, purpose), type=tuple[str, ...])
