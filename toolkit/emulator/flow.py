"""Lays a kernel out as one list of instructions in which lanes reconverge by themselves.

A warp always runs the lanes that are furthest behind in the list. If every block comes after
the blocks that lead to it, and each loop is in one piece with a single jump back at its end, then
lanes that took different branches meet again at the first instruction that they have in common.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from toolkit.emulator.ptx import Address, Function, Instruction, Literal, Module, Operand, Scalar
from toolkit.jit.errors import KernelError
from toolkit.jit.sites import where

Body = list[Instruction | str]

BUILT_IN_FUNCTIONS = ("vprintf", "__assertfail")
MAX_INSTRUCTIONS = 2_000_000
WAITING_INSTRUCTIONS = {"bar", "barrier", "shfl", "vote", "match", "redux", "mma", "ldmatrix"}
WAITING_INSTRUCTIONS |= {"stmatrix", "elect", "wgmma", "setmaxnreg"}


@dataclass(eq=False)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    branch: Instruction | None = None  # the `bra` that ends the block, if there is one
    taken: "Block | None" = None
    following: "Block | None" = None  # where the lanes that do not branch go
    closes_loop: bool = False

    @property
    def successors(self) -> list["Block"]:
        return [block for block in (self.following, self.taken) if block is not None]


def lay_out(module: Module, kernel: Function) -> list[Block]:
    body = _Inliner(module).expand(kernel, {}, None, ())
    body.append(Instruction("exit", [], ()))
    blocks = _split(body)
    return _order(blocks[:1], set(blocks))


class _Inliner:
    """Replaces each call by the body of the function, whose parameters alias the arguments."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.numbers = itertools.count()
        self.size = 0

    def expand(
        self,
        function: Function,
        aliases: dict[str, str],
        call: Instruction | None,
        callers: tuple[str, ...],
    ) -> Body:
        self.size += len(function.body)
        if self.size > MAX_INSTRUCTIONS:
            raise KernelError(f"the kernel has over {MAX_INSTRUCTIONS} instructions once inlined")
        end = f"return@{next(self.numbers)}"
        if call:
            aliases |= {label: label + end for label in function.body if isinstance(label, str)}
        body: Body = []
        for statement in function.body:
            if isinstance(statement, str):
                body.append(aliases.get(statement, statement))
                continue
            if call:
                operands = [_rename(operand, aliases) for operand in statement.operands]
                site = statement.site + call.site
                statement = Instruction(statement.opcode, operands, site, statement.guard)
            name = statement.name
            if name == "ret" and call:
                body.append(Instruction("bra", [[Literal(end)]], statement.site, statement.guard))
            elif name == "call":
                body += self.branch_around(statement, self.call(statement, (*callers, function.name)))
            elif name in WAITING_INSTRUCTIONS and statement.guard:
                unguarded = Instruction(statement.opcode, statement.operands, statement.site)
                body += self.branch_around(statement, [unguarded])
            else:
                body.append(statement)
        return [*body, end]

    def branch_around(self, instruction: Instruction, body: Body) -> Body:
        if instruction.guard is None:
            return body
        label = f"skip@{next(self.numbers)}"
        unless = instruction.guard._replace(negated=not instruction.guard.negated)
        return [Instruction("bra", [[Literal(label)]], instruction.site, unless), *body, label]

    def call(self, call: Instruction, callers: tuple[str, ...]) -> Body:
        groups = [[str(scalar[0]) for scalar in _scalars(operand)] for operand in call.operands]
        has_results = not groups[0] or groups[0][0] in self.module.variables
        results = groups.pop(0) if has_results else []
        name, arguments = groups[0][0], groups[1] if len(groups) > 1 else []
        place = where(call.site)
        if name in BUILT_IN_FUNCTIONS:
            return [Instruction(name, [[Literal(each)] for each in arguments], call.site)]
        if name.startswith("cudaCG"):
            raise KernelError(f"{place}: the emulator runs blocks one after another, so it has no grid-wide sync")
        if name not in self.module.functions:
            raise KernelError(f"{place}: the kernel calls `{name}`, which the PTX does not define")
        if name in callers:
            raise KernelError(f"{place}: the emulator does not run recursive functions")
        function = self.module.functions[name]
        declared = [variable.name for variable in function.results + function.parameters]
        if len(declared) != len(results + arguments):
            raise KernelError(f"{place}: the call to `{name}` does not match its .param list")
        aliases = dict(zip(declared, results + arguments, strict=True))
        return self.expand(function, aliases, call, callers)


def _scalars(operand: Operand) -> list[Scalar]:
    return [operand.base] if isinstance(operand, Address) else operand


def _rename(operand: Operand, aliases: dict[str, str]) -> Operand:
    renamed = [
        scalar._replace(text=aliases[scalar.text]) if isinstance(scalar, Literal) and scalar.text in aliases else scalar
        for scalar in _scalars(operand)
    ]
    return Address(renamed[0], operand.offset) if isinstance(operand, Address) else renamed


def _split(body: Body) -> list[Block]:
    """Cut the body into basic blocks; the first is the entry, and nothing jumps to it."""
    targets = {
        statement.scalar(0)[0] for statement in body if isinstance(statement, Instruction) and statement.name == "bra"
    }
    blocks, labelled = [Block()], {}

    def start_block(falls_through: bool) -> None:
        blocks.append(Block())
        if falls_through:
            blocks[-2].following = blocks[-1]

    for statement in body:
        if isinstance(statement, str):
            if statement in targets:
                start_block(falls_through=True)
                labelled[statement] = blocks[-1]
        elif statement.name == "bra":
            blocks[-1].branch = statement
            start_block(falls_through=statement.guard is not None)
        else:
            blocks[-1].instructions.append(statement)
            if statement.name in ("ret", "exit", "trap") and statement.guard is None:
                start_block(falls_through=False)
    for block in blocks:
        if block.branch:
            label = block.branch.scalar(0)[0]
            if label not in labelled:
                raise KernelError(f"{where(block.branch.site)}: there is no label `{label}`")
            block.taken = labelled[label]
    return blocks


def _order(entries: list[Block], region: set[Block]) -> list[Block]:
    ordered = []
    for component in reversed(list(_components(entries, region))):
        header = component[0]
        if len(component) == 1 and header not in header.successors:
            ordered.append(header)
            continue
        latch = Block(following=header, closes_loop=True)
        for block in component:
            if block.taken is header:
                block.taken = latch
            if block.following is header:
                block.following = latch
        ordered += [*_order([header], set(component)), latch]
    return ordered


def _components(entries: list[Block], region: set[Block]) -> Iterator[list[Block]]:
    """Strongly connected components, last first, each led by the block that was entered first."""
    number: dict[Block, int] = {}
    path: list[Block] = []
    roots: list[int] = []
    finished: set[Block] = set()
    work: list[tuple[Block | None, list[Block]]] = [(None, list(entries))]
    while work:
        block, successors = work[-1]
        if not successors:
            work.pop()
            if block is not None and roots[-1] == number[block]:
                component = path[roots[-1] :]
                del path[roots.pop() :]
                finished.update(component)
                yield component
        elif (successor := successors.pop()) not in region or successor in finished:
            continue
        elif successor in number:
            while roots[-1] > number[successor]:
                roots.pop()
        else:
            number[successor] = len(path)
            roots.append(len(path))
            path.append(successor)
            work.append((successor, successor.successors))
