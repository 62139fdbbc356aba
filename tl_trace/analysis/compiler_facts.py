"""What the compiler made of the user's own build, and what caps its blocks per SM."""

from dataclasses import dataclass
from typing import Literal

from tl_trace.data.machine_code import LocalAccesses, MachineCode
from tl_trace.data.model import Hardware, Kernel

Cap = Literal["registers", "shared memory", "threads", "blocks"]
_REGISTERS_AT_A_TIME = 256  # for each warp
_SHARED_RESERVED, _SHARED_AT_A_TIME = 1024, 128  # bytes for each block, from compute capability 8.0 on


@dataclass(frozen=True)
class CompilerFacts:
    registers: int
    shared_bytes: int | None
    blocks_per_sm: int
    capped_by: tuple[Cap, ...]  # each of these alone allows no more blocks
    spill_bytes: int
    spills_in_loops: tuple[LocalAccesses, ...]
    serialised: bool
    serialised_reason: str

    @property
    def local_accesses(self) -> int:
        """Loads and stores of local memory in loops."""
        return sum(each.loads + each.stores for each in self.spills_in_loops)


def facts_of(kernel: Kernel, hardware: Hardware | None) -> CompilerFacts | None:
    stock, code = kernel.untraced, kernel.machine_code or MachineCode()
    if stock is None:
        return None
    allowed: dict[Cap, int] = {}
    if hardware and kernel.threads and kernel.machine_code:
        warps, reserved = -(-kernel.threads // 32), _SHARED_RESERVED * (hardware.capability >= (8, 0))
        a_warp = _rounded(max(1, stock.registers) * 32, _REGISTERS_AT_A_TIME)
        allowed = {
            "registers": hardware.registers_per_sm // 4 // a_warp * 4 // warps,  # an SM has four register files
            "shared memory": hardware.shared_bytes_per_sm
            // _rounded(code.shared_bytes + reserved or 1, _SHARED_AT_A_TIME),
            "threads": hardware.threads_per_sm // (warps * 32),
            "blocks": hardware.blocks_per_sm,
        }
    return CompilerFacts(
        stock.registers,
        code.shared_bytes if kernel.machine_code else None,
        stock.blocks_per_sm,
        tuple(cap for cap, blocks in allowed.items() if blocks <= stock.blocks_per_sm),
        stock.spill_bytes,
        code.local_accesses,
        code.serialised,
        code.serialised_reason,
    )


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step
