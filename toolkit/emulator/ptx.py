"""Reads PTX text into functions, variables and instructions."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from toolkit.jit.errors import KernelError
from toolkit.jit.kernel_limits import read_directives
from toolkit.jit.sites import Site, SourceLine, as_python_named_it


class Register(NamedTuple):
    name: str
    bits: int  # 1 for a predicate
    negated: bool = False


class Literal(NamedTuple):
    """A number, or the name of a variable, function or label."""

    text: str
    offset: int = 0


class Address(NamedTuple):
    base: Register | Literal
    offset: int


Scalar = Register | Literal
Operand = Address | list[Scalar]  # `{a, b}`, `a|b` and `(a, b)` are lists; so is a plain `a`


@dataclass(slots=True)
class Instruction:
    opcode: str
    operands: list[Operand]
    site: Site
    guard: Register | None = None

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def scalar(self, position: int) -> Scalar:
        operand = self.operands[position]
        return operand.base if isinstance(operand, Address) else operand[0]


class Variable(NamedTuple):
    name: str
    space: str
    type: str
    size: int | None  # None for dynamic shared memory
    alignment: int
    initial: list[str]


@dataclass
class Function:
    name: str
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]  # maxntid, reqntid, maxnreg
    body: list[Instruction | str] = field(default_factory=list)  # a string is a label


@dataclass
class Module:
    kernels: list[Function] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)


COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
STATEMENT = re.compile(
    r"""\s*(?:
      (?P<line>\.(?:loc|file|version|target|address_size)\s[^\n]*)
    | (?P<section>\.section[^{]*\{[^}]*\})
    | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*[{;])
    | (?P<brace>[{}])
    | (?P<label>[\w$%]+)\s*:(?!:)
    | (?P<plain>[^;]*);
    )""",
    re.VERBOSE,
)
HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$%]+)\s*(?:\(([^)]*)\))?")
FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
LOCATION = re.compile(r"\.loc\s+(\d+\s+\d+\s+\d+)(?:.*inlined_at\s+(\d+\s+\d+\s+\d+))?")
INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"[\[{(][^\]})]*[\]})](?:\|[^,]+)?|[^,]+")
TENSOR_OPERAND = re.compile(r"\[([^\],]*),(\{[^}]*\})\]")  # `[map, {x, y}]` is read as `[map], {x, y}`
SPACE = re.compile(r"\.(reg|global|const|shared|local|param)\b")
TYPE = re.compile(r"\.(pred|(?:[busf]|bf|tf)\d+(?:x2)?)\b")
DECLARED = re.compile(r"(?:^|[\s,])([A-Za-z_$%][\w$]*)\s*(?:<(\d+)>|((?:\[\s*\d*\s*\])*))")


def type_bits(type: str) -> int:
    if type == "pred":
        return 1
    bits, pair, _ = type.lstrip("busft").partition("x")
    return int(bits) * (2 if pair else 1)


class Scope:
    """The names declared between a pair of braces. Each gets a suffix that makes it unique."""

    def __init__(self, parent: Scope | None, suffix: str) -> None:
        self.parent = parent
        self.suffix = suffix
        self.names: dict[str, Scalar] = {}
        self.register_ranges: dict[str, int] = {}  # `.reg .b32 %r<9>` is {"%r": 32}

    def scalar(self, text: str) -> Scalar:
        if text in self.names:
            return self.names[text]
        if bits := self.register_ranges.get(text.rstrip("0123456789")):
            self.names[text] = Register(text + self.suffix, bits)
            return self.names[text]
        if text.startswith("!") and isinstance(register := self.scalar(text[1:]), Register):
            return register._replace(negated=True)
        name, plus, offset = text.partition("+")
        if plus and not name[0].isdigit() and isinstance(symbol := self.scalar(name), Literal):
            return symbol._replace(offset=int(offset, 0))
        return self.parent.scalar(text) if self.parent else Literal(text)

    def operand(self, text: str) -> Operand:
        if text[0] == "[" and "," not in text:
            base, _, offset = text[1:-1].partition("+")
            return Address(self.scalar(base), int(offset or "0", 0))
        if text[0] in "[{(" or "|" in text:
            return [self.scalar(part) for part in re.findall(r"[^\[\]{}(),|]+", text)]
        return [self.scalar(text)]


def parse(text: str) -> Module:
    return _Parser(text).read()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        self.files = {number: _unescape(name) for number, name in FILE.findall(self.text)}
        self.module = Module()
        self.scope = Scope(None, "")
        self.scope_count = 0
        self.body: list[Instruction | str] = []
        self.site: Site = ()
        self.sites: dict[str, Site] = {}
        self.jump_tables: dict[str, list[str]] = {}
        # Operands are read last, because a branch can name a label further down.
        self.unresolved: list[tuple[Instruction, str, Scope]] = []

    def read(self) -> Module:
        position, line = 0, 1
        while found := STATEMENT.match(self.text, position):
            kind = found.lastgroup or ""
            line += self.text.count("\n", position, found.end())
            position = found.end()
            try:
                self.read_statement(kind, found[kind].strip(), line)
            except (ValueError, LookupError, TypeError) as error:
                raise KernelError(f"cannot read PTX line {line}: {found[kind]!r}") from error
        rest = self.text[position:].strip("\0 \t\r\n")
        if rest or self.scope.parent:
            raise KernelError(f"cannot read the PTX after line {line}: {rest[:60]!r}")
        for instruction, text, scope in self.unresolved:
            try:
                parts = OPERAND.findall(TENSOR_OPERAND.sub(r"[\1],\2", text) if "}]" in text else text)
                instruction.operands = [scope.operand(part) for part in parts]
            except (ValueError, IndexError) as error:
                raise KernelError(f"cannot read `{instruction.opcode} {text}`") from error
        return self.module

    def read_statement(self, kind: str, text: str, line: int) -> None:
        site = self.site or (SourceLine("<ptx>", line),)
        if text.startswith(".branchtargets"):
            self.jump_tables[str(self.body.pop())] = text.removeprefix(".branchtargets").split(",")
        elif text.startswith("brx.idx"):
            self.add_switch(text, site)
        elif kind == "plain" and text.startswith("."):
            self.declare(text)
        elif kind == "plain" and text:
            self.add_instruction(text, site)
        elif kind == "line" and (location := LOCATION.match(text)):
            self.move_to(location[1], location[2])
        elif kind == "label":
            self.scope.names[text] = Literal(text + self.scope.suffix)
            self.body.append(text + self.scope.suffix)
        elif kind == "header" and text.endswith("{"):
            self.open_function(text)
        elif text == "{":
            self.open_scope()
        elif text == "}":
            if self.scope.parent is None:
                raise ValueError("unbalanced braces")
            self.scope = self.scope.parent

    def move_to(self, location: str, inlined_at: str | None) -> None:
        site = self.sites[location] = (self.source_line(location), *(self.caller(inlined_at) if inlined_at else ()))
        if inlined_at or site[0].line or not self.site:  # line 0 is code that the optimiser merged
            self.site = site

    def source_line(self, location: str) -> SourceLine:
        file, line, _column = location.split()
        return SourceLine(as_python_named_it(self.files.get(file, "<unknown>")), int(line))

    def caller(self, location: str) -> Site:
        return self.sites.get(location) or (self.source_line(location),)

    def open_scope(self) -> None:
        self.scope_count += 1
        self.scope = Scope(self.scope, f"#{self.scope_count}")

    def open_function(self, text: str) -> None:
        header = HEADER.search(re.sub(r"\.attribute\s*\([^)]*\)+", "", text))
        if header is None:
            raise ValueError("no function name")
        kind, results, name, parameters = header.groups("")
        self.open_scope()
        directives = read_directives(text)
        function = Function(
            name,
            [variable for part in parameters.split(",") for variable in self.declare(part)],
            [variable for part in results.split(",") for variable in self.declare(part)],
            directives,
        )
        self.body, self.site = function.body, ()
        if kind == "entry":
            self.module.kernels.append(function)
        else:
            self.module.functions[name] = function

    def add_instruction(self, text: str, site: Site) -> None:
        found = INSTRUCTION.match(text)
        if found is None:
            raise ValueError("no opcode")
        guard_text, opcode, operands = found.groups()
        guard = self.scope.scalar(guard_text.replace(" ", "")) if guard_text else None
        if isinstance(guard, Literal):
            raise ValueError("undeclared predicate")
        instruction = Instruction(opcode, [], site, guard)
        self.body.append(instruction)
        self.unresolved.append((instruction, "".join(operands.split()), self.scope))

    def add_switch(self, text: str, site: Site) -> None:
        """A jump through a table, as a test and a branch for each entry."""
        _, index, table = text.replace(",", " ").split()
        self.scope.names["%is_case"] = Register("%is_case", 1)
        for case, label in enumerate(self.jump_tables[self.scope.scalar(table)[0]]):
            self.add_instruction(f"setp.eq.u32 %is_case, {index}, {case}", site)
            self.add_instruction(f"@%is_case bra {label}", site)
        self.add_instruction("trap", site)

    def declare(self, text: str) -> list[Variable]:
        declaration, _, initial = text.partition("=")
        space, type = SPACE.search(declaration), TYPE.search(declaration)
        if space is None or type is None or text.startswith((".pragma", ".callprototype")):
            return []
        bits = type_bits(type[1])
        vector = re.search(r"\.v(\d)\b", declaration)
        element_size = bits // 8 * (int(vector[1]) if vector else 1)
        # After `.ptr`, an alignment describes what the parameter points to.
        alignment = re.search(r"\.align\s+(\d+)", declaration.partition(".ptr")[0])
        values = re.findall(r"[^\s{},]+", initial)
        variables = []
        for name, count, extents in DECLARED.findall(declaration[type.end() :]):
            unique = name + self.scope.suffix
            if count:
                self.scope.register_ranges[name] = bits
            elif space[1] == "reg":
                self.scope.names[name] = Register(unique, bits)
            else:
                size = element_size
                for extent in re.findall(r"\[\s*(\d*)\s*\]", extents):
                    size *= int(extent or len(values))
                variable = Variable(
                    unique,
                    space[1],
                    type[1],
                    None if space[1] == "shared" and ".extern" in text else size,
                    int(alignment[1]) if alignment else element_size,
                    values,
                )
                self.scope.names[name] = Literal(unique)
                self.module.variables[unique] = variable
                variables.append(variable)
        return variables


def _unescape(name: str) -> str:
    """NVVM writes a path's backslashes doubled and its non-ASCII bytes in octal."""
    try:
        return codecs.decode(name.encode(), "unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        return name
