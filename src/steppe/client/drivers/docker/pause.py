"""The image of the container that holds an allocation's network. It is made here, so no registry is needed."""

import io
import platform
import struct
import tarfile

from steppe.errors import Invalid

REPOSITORY, TAG, PROGRAM = "localhost/steppe-pause", "1", "/pause"

# For each machine, its number in ELF, and code that sleeps for ever.
PROGRAMS = {
    # mov eax, SYS_pause; syscall; jmp to the start
    "x86_64": (62, bytes.fromhex("b822000000 0f05 ebf7")),
    # mov x0..x3, 0; mov x8, SYS_ppoll; svc 0; b to the start
    "aarch64": (183, struct.pack("<7I", *range(0xD2800000, 0xD2800004), 0xD2800928, 0xD4000001, 0x17FFFFFA)),
}
LOAD_ADDRESS = 0x400000
FILE_HEADER, SEGMENT_HEADER = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")


def _executable(machine: int, code: bytes) -> bytes:
    """The least that Linux runs: a 64-bit ELF header, and one readable and executable segment."""
    start = FILE_HEADER.size + SEGMENT_HEADER.size
    size, sizes = start + len(code), (FILE_HEADER.size, SEGMENT_HEADER.size)
    header = FILE_HEADER.pack(b"\x7fELF\2\1\1", 2, machine, 1, LOAD_ADDRESS + start, sizes[0], 0, 0, *sizes, 1, 0, 0, 0)
    return header + SEGMENT_HEADER.pack(1, 5, 0, LOAD_ADDRESS, LOAD_ADDRESS, size, size, 0x10000) + code


def root_archive() -> bytes:
    if platform.machine() not in PROGRAMS:
        raise Invalid(f"on {platform.machine()}, a shared network needs infra_image in the client's plugin block")
    program, packed = _executable(*PROGRAMS[platform.machine()]), io.BytesIO()
    entry = tarfile.TarInfo(PROGRAM.lstrip("/"))
    entry.size, entry.mode = len(program), 0o755
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(program))
    return packed.getvalue()
