"""PTX text to a list of instructions."""

import re
from collections import ChainMap
from dataclasses import dataclass, field

from tests.simulated_gpu.ptxsim.errors import Unsupported

# Where a GPU since Ampere starts a program's shared memory. Hopper's swizzles rely on its alignment.
SHARED_BASE = 1024
_SPECIAL_REGISTER = re.compile(r"%(?:(?:tid|ntid|ctaid|nctaid)\.[xyz]|laneid)")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")


@dataclass(frozen=True)
class Register:
    name: str
    bits: int  # 1 for a predicate
    negated: bool = False


@dataclass(frozen=True)
class Address:
    base: Register | int | str
    offset: int


# An int is an immediate's bits, and a str is a label, a parameter or the sink "_".
Operand = Register | Address | int | str | tuple["Operand", ...]


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | None
    text: str


@dataclass
class Kernel:
    name: str
    parameters: dict[str, int]  # name and bits
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


def as_tuple(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def _operand(text: str, names: ChainMap[str, Operand]) -> Operand:
    text = text.strip()
    if text in names:
        return names[text]
    if text[0] == "{":
        parts = tuple(_operand(part, names) for part in text[1:-1].split(","))
        return parts if len(parts) > 1 else parts[0]
    if "|" in text:
        return tuple(_operand(part, names) for part in text.split("|"))
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, names), int(offset or "0", 0))  # type: ignore[arg-type]
    if text[0] == "!":
        return Register(names[text[1:]].name, 1, negated=True)  # type: ignore[union-attr]
    if _SPECIAL_REGISTER.fullmatch(text):
        return Register(text, 32)
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text):
        return int(text.removesuffix("U"), 0)
    if re.fullmatch(r"[$A-Za-z_][\w$]*", text):
        return text
    raise Unsupported(f"operand {text}")


def _declare(statement: str, scope: int) -> dict[str, Operand]:
    match = re.fullmatch(r"\.reg\s+\.(?:pred|[bsuf](16|32|64))\s+(.+)", statement, re.DOTALL)
    if not match:
        raise Unsupported(statement)
    names = []
    for stem, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", match[2]):
        names += [f"{stem}{index}" for index in range(int(count))] if count else [stem]
    return {name: Register(f"{name}@{scope}" if scope else name, int(match[1] or 1)) for name in names}


def _instruction(statement: str, names: ChainMap[str, Operand]) -> Instruction:
    words = statement.split()
    guard = _operand(words.pop(0)[1:], names) if words[0][0] == "@" else None
    operands = tuple(_operand(text, names) for text in _OPERAND.findall(" ".join(words[1:])))
    return Instruction(words[0], operands, guard, statement)  # type: ignore[arg-type]


def parse(ptx: str) -> Kernel:
    """The module's one kernel."""
    ptx = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", ptx, flags=re.MULTILINE).split(".section")[0]
    entry = re.search(r"\.entry\s+(\w+)\s*\(([^)]*)\)[^{]*\{", ptx)
    if entry is None:
        raise Unsupported("a module with no kernel")
    parameters = {name: int(bits) for bits, name in re.findall(r"\.param \.[a-z](\d+) [^,]*?(\w+)\s*(?:,|$)", entry[2])}
    kernel = Kernel(entry[1], parameters)
    shared = re.findall(r"\.extern \.shared [^;]*?(\w+)\[\];", ptx)
    names: ChainMap[str, Operand] = ChainMap(dict.fromkeys(shared, SHARED_BASE))
    scopes = [0]
    for match in _STATEMENT.finditer(ptx, entry.end()):
        brace, label, statement = match.groups()
        if brace == "{":
            names, scopes = names.new_child(), [*scopes, match.start()]
        elif brace == "}" and len(scopes) == 1:
            break
        elif brace == "}":
            names, scopes = names.parents, scopes[:-1]
        elif label:
            kernel.labels[label] = len(kernel.instructions)
        elif statement[0] != ".":
            kernel.instructions.append(_instruction(statement, names))
        elif not statement.startswith(".pragma"):
            names.update(_declare(statement, scopes[-1]))
    return kernel
