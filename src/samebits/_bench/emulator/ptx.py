"""Parses the PTX of one kernel into its parameters, its variables and its basic blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[%$\w]+)\s+)?([\w.:]+)(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_NAME = re.compile(r"(?<![\w.%$])[%$A-Za-z_][\w$]*")
_LOCATION = re.compile(r"\.loc\s.*")
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.S)
_VARIABLE = re.compile(r"^\.global .*\.b8 (\S+)\[(\d+)\](?: = \{(.*)\})?;", re.M)


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple[str, ...]  # of a tile, if `base` points to a tensor map


Operand = str | tuple[str, ...] | Address


class Instruction(NamedTuple):
    guard: str | None  # a predicate, with "!" in front if it is negated
    opcode: str
    operands: tuple[Operand, ...]
    line: str  # the file and line of the kernel's source

    def names(self, operands: slice = slice(None)) -> set[str]:
        """Return the registers and literals in some operands, and the guard."""
        names = {self.guard} if self.guard else set()
        for operand in self.operands[operands]:
            if isinstance(operand, Address):
                names.update(operand.coordinates, [operand.base])
            else:
                names.update(vector(operand))
        return {name.lstrip("!") for name in names}


@dataclass
class Module:
    parameters: list[str]
    variables: dict[str, bytes]  # in global memory, such as libdevice's tables
    blocks: list[list[Instruction]] = field(default_factory=lambda: [[]])
    labels: dict[str, int] = field(default_factory=dict)  # the block that each one starts
    locals: dict[str, int] = field(default_factory=dict)  # offsets in a thread's local memory
    local_size: int = 0


def vector(operand: str | tuple) -> tuple[str, ...]:
    return (operand,) if isinstance(operand, str) else operand


def parse(ptx: str) -> Module:
    """Parse the entry function. Only a block's last instruction can be a branch or an exit."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*)"', ptx))
    # Within inline assembly, LLVM counts on from the source's line, one for each line of the asm.
    ptx = _INLINE_ASSEMBLY.sub(lambda asm: _LOCATION.sub("", asm[0]), ptx)
    head, _, entry = re.sub(r"//.*", "", ptx).partition(".entry")
    signature, _, body = entry.partition("{")
    module = Module(
        re.findall(r"\.param [^,)]*?([\w$]+_param_\d+)", signature),
        {
            name: bytes(map(int, re.findall(r"\d+", values))).ljust(int(size), b"\0")
            for name, size, values in _VARIABLE.findall(head)
        },
    )
    line = "an unknown line"
    for is_label, text in _statements(_LOCATION.sub(r"\g<0>;", body)):
        if is_label:
            if module.blocks[-1]:
                module.blocks.append([])
            module.labels[text] = len(module.blocks) - 1
        elif text.startswith(".local"):
            name, size = re.findall(r"(\S+)\[(\d+)\]", text)[0]
            module.locals[name] = module.local_size
            module.local_size += -(-int(size) // 16) * 16
        elif text.startswith(".loc"):
            line = _source_line(text, files) or line
        elif not text.startswith(".") and (parts := _INSTRUCTION.match(text)):
            guard, opcode, rest = (re.sub(r"\s", "", part or "") for part in parts.groups())
            operands = tuple(map(_operand, _OPERAND.findall(rest)))
            module.blocks[-1].append(Instruction(guard or None, opcode, operands, line))
            if opcode.startswith(("bra", "ret", "exit")):
                module.blocks.append([])
    return module


def _statements(body: str) -> Iterator[tuple[bool, str]]:
    """Yield (is a label, text). Names that inline assembly declares get their scope's number."""
    scopes: list[tuple[int, set[str]]] = [(0, set())]
    numbers, statements = count(1), []
    for brace, label, text in (match.groups() for match in _STATEMENT.finditer(body)):
        if brace == "{":
            scopes = [*scopes, (next(numbers), set())]
        elif brace == "}":
            if not (scopes := scopes[:-1]):
                break
        elif text and text.startswith(".reg"):
            if len(scopes) > 1:
                for name, size in re.findall(r"(?<![.\w])([%$\w]+)(?:<(\d+)>)?", text):
                    scopes[-1][1].update(
                        [f"{name}{i}" for i in range(int(size))] if size else [name]
                    )
        elif label and not label.startswith(("$L__tmp", "$L__func")):  # those are for debuggers
            scopes[-1][1].add(label)
            statements.append((True, label, scopes))
        elif text:
            statements.append((False, text, scopes))
    # A branch can come before its label, so names are resolved only now.
    for is_label, text, scopes in statements:
        if len(scopes) > 1:
            renamed = {name: f"{name}${number}" for number, names in scopes[1:] for name in names}
            text = _rename(text, renamed)
        yield is_label, text


def _rename(text: str, renamed: dict[str, str]) -> str:
    return _NAME.sub(lambda name: renamed.get(name[0], name[0]), text)


def _source_line(directive: str, files: dict[str, str]) -> str | None:
    """Return the line that a `.loc` names, or its caller's if it lies in Triton's own library."""
    for number, line in re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", directive):
        if line != "0" and "triton/language/" not in files[number]:
            return f"{files[number]}:{line}"
    return None


def _operand(text: str) -> Operand:
    if text[0] == "[":
        place, *coordinates = re.findall(r"[^\[\]{},]+", text)
        base, _, offset = place.partition("+")
        return Address(base, int(offset or "0", 0), tuple(coordinates))
    return tuple(re.findall(r"[^{}(),|]+", text)) if text[0] in "{(" or "|" in text else text
