"""Usage: check_stalls.py OBJECT...

Fails if a kernel may read a register before it has been cleared. A GPU does not wait for such a
result by itself: ptxas gives each instruction a number of cycles to stall. ptxas 13.0 counts them
from a register's last write even if that is conditional, and so gives too few to a slower `CS2R`
before it. The kernel then reads the old value now and then, as in `p = c ? q : nullptr; if (p)`.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

# What ptxas leaves between a CS2R and arithmetic on its result, where nothing misleads it.
CYCLES_TO_CLEAR = {"sm_100": 6}
USUAL_CYCLES = 7

LINE = re.compile(r"/\*(\w+)\*/\s+(@\S+ )?(\S+)(.*?);\s+/\* \w+ \*/\s+/\* (\w+) \*/")


class Instruction(NamedTuple):
    address: str
    is_conditional: bool
    name: str
    operands: str
    stall: int

    def clears(self) -> bool:
        return self.name == "CS2R" and "SRZ" in self.operands

    def registers(self) -> tuple[set[int], set[int]]:
        """Those that it writes, and those that it reads."""
        first, _, rest = self.operands.strip().partition(",")
        if not re.fullmatch(r"R\d+", first):
            return set(), numbers_in(self.operands)
        width = 4 if ".128" in self.name else 2 if re.search("WIDE|64|CS2R", self.name) else 1
        return {int(first[1:]) + i for i in range(width)}, numbers_in(rest)


def numbers_in(operands: str) -> set[int]:
    return {*map(int, re.findall(r"\bR(\d+)", operands))}


def kernels(path: str) -> Iterator[tuple[str, str, list[Instruction]]]:
    """Each one's architecture, name and code."""
    listing = subprocess.check_output(["cuobjdump", "-sass", path], text=True)
    for image in listing.split("code for ")[1:]:
        for kernel in image.split("Function : ")[1:]:
            code = [
                Instruction(address, bool(condition), name, operands, int(high, 16) >> 41 & 15)
                for address, condition, name, operands, high in LINE.findall(kernel)
            ]
            yield image.partition("\n")[0], kernel.partition("\n")[0], code


def is_read_within(cycles: int, code: list[Instruction]) -> bool:
    """Whether the first instruction's result is, after a conditional write to its registers."""
    pending, _ = code[0].registers()
    waited, is_hidden = code[0].stall, False
    for instruction in code[1:]:
        if waited >= cycles or instruction.name.startswith(("BRA", "CALL", "RET", "EXIT")):
            break
        writes, reads = instruction.registers()
        if reads & pending:
            return is_hidden
        if instruction.is_conditional:
            is_hidden |= bool(writes & pending)
        else:
            pending -= writes
        waited += instruction.stall
    return False


def main() -> None:
    checked, faults = 0, []
    for path in sys.argv[1:]:
        for architecture, name, code in kernels(path):
            checked += bool(code)
            cycles = CYCLES_TO_CLEAR.get(architecture, USUAL_CYCLES)
            faults += [
                f"{architecture}: the CS2R at {each.address} is read too soon in {name}"
                for i, each in enumerate(code)
                if each.clears() and is_read_within(cycles, code[i : i + cycles])
            ]
    print(*faults, f"{checked} kernels, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults) or checked == 0)


if __name__ == "__main__":
    main()
