"""The loop IR as LLVM text. Names are all generated: nothing from a model file reaches the text."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager

from rnnc._backends.cpu.codegen import counters, flags, instructions, integers
from rnnc._backends.cpu.codegen.instructions import SCALARS, STORED, splat, vector_type
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.targets import Target
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.types import BOOL, INT
from rnnc._schedule.narrow import Element

ENTRY = "rnnc.run"
_RUN, _POOL, _RUN_WATCHED, _WATCH, _GIVE_WAY = 0, 1, 3, 4, 5  # the words of a `Team`

# LLVM's strength reduction takes a time that grows with the square of a function's length, and gains little
# in a loop that calls kernels. After so many of those, a function hides their counters from it.
_MOST_REDUCED_LOOPS = 32
_HIDDEN = 'call i64 asm "", "=r,0"(i64 {}) nounwind willreturn memory(none)'


def emit_module(entry: ir.Function, target: Target) -> str:
    """Defines `ENTRY`, which takes the entry's arguments and leaves the float flags as they were."""
    module = _Module(target, entry.keeps_denormals)
    name = module.define(entry)
    parameters = _parameters(entry)
    text = "".join(module.texts)
    return "\n".join([
        text,
        *instructions.definitions(text, target),
        instructions.FLOOR_DIVISION.replace("ATTRIBUTES", target.attributes),
        flags.definitions(target),
        counters.definitions(text, target),
        f"define internal void @{ENTRY}({parameters}) {target.attributes} {{",
        *_with_flags("keep" if entry.keeps_denormals else "flush", f"  call void @{name}({parameters})"),
        "  ret void\n}\n",
    ])  # fmt: skip


def _with_flags(action: str, call: str) -> list[str]:
    return [
        f"  %flags = call i64 @rnnc.{action}_denormals()",
        call,
        "  call void @rnnc.restore_flags(i64 %flags)",
    ]


def _parameters(function: ir.Function) -> str:
    pointers = [f"ptr %p{index}" for index in range(len(function.pointers))]
    sizes = [f"i64 %s{index}" for index in range(len(function.sizes))]
    return ", ".join(pointers + sizes + ["i64 %part", "i64 %parts"] * function.shares)


class _Module:
    def __init__(self, target: Target, keeps_denormals: bool) -> None:
        self.target, self.keeps_denormals = target, keeps_denormals
        self.texts: list[str] = []
        self._names: dict[str, str] = {}  # by text, so that equal kernels are compiled once
        self._by_body: dict[int, str] = {}  # and by the id of the body, so that they are written once

    def define(self, function: ir.Function) -> str:
        if id(function.body) in self._by_body:
            return self._by_body[id(function.body)]
        body = _Function(self, function).text()
        text = f"({_parameters(function)}) noinline {self.target.attributes} {{\n{body}}}\n"
        if text not in self._names:
            self._names[text] = name = f"{function.kind}{len(self._names)}"
            self.texts.append(f"define internal void @{name}{text}")
            if function.shares:
                self.texts.append(self._task(name, function))
        return self._by_body.setdefault(id(function.body), self._names[text])

    def _task(self, name: str, function: ir.Function) -> str:
        """What the thread pool calls: it unpacks the arguments from an array of words."""
        head = f"define internal void @{name}.task(ptr %words, i64 %part, i64 %parts)"
        lines = [f"{head} {self.target.attributes} {{"]
        for index, parameter in enumerate(_parameters(function).split(", ")[:-2]):
            type, register = parameter.split()
            lines.append(f"  %word{index} = getelementptr i64, ptr %words, i64 {index}")
            lines.append(f"  {register} = load {type}, ptr %word{index}")
        call = f"  call void @{name}({_parameters(function)})"
        lines += _with_flags("keep", call) if self.keeps_denormals else [call]  # workers flush by default
        return "\n".join([*lines, "  ret void\n}\n"])


class _Function:
    def __init__(self, module: _Module, function: ir.Function) -> None:
        self.module, self.function = module, function
        self.lines: list[str] = []
        self.stack: list[str] = []
        self.block = "start"
        self.count = self.calling_loops = 0
        # What each pointer, register, size and address is called at this point.
        self.names: ChainMap[object, str] = ChainMap()
        self.names.update({name: f"%p{index}" for index, name in enumerate(function.pointers)})
        self.names.update({size: f"%s{index}" for index, size in enumerate(function.sizes)})
        self.names.update({ir.PART: "%part", ir.PARTS: "%parts"})
        self.age: dict[dims.Symbol, int] = {}

    def text(self) -> str:
        self.statements(self.function.body)
        return "\n".join(["start:", *self.stack, *self.lines, "  ret void\n"])

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def emit(self, instruction: str) -> str:
        name = self.fresh("%t")
        self.lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    def statements(self, body: list[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case ir.Set(register, value):
                    self.names[register.name] = self.vector(value)
                case ir.Store(address, value, stride):
                    self.store(address, value, stride)
                case ir.Publish(address, count):
                    self.do(counters.PUBLISH.format(self.address(address), self.size(count)))
                case ir.Prefetch(address):
                    self.do(f"call void @llvm.prefetch.p0(ptr {self.address(address)}, i32 0, i32 3, i32 1)")
                case ir.Let(symbol, value):
                    self.bind(
                        symbol, self.size(value) if isinstance(value, int | dims.Expr) else self.scalar(value)
                    )
                case ir.Point(pointer, int(count)):
                    self.names[pointer] = self.words(count)
                case ir.Point(pointer, ir.Address() as target):
                    self.names[pointer] = self.address(target)
                case ir.For():
                    self.loop(statement)
                case ir.If(condition, inner):
                    if isinstance(condition, int | dims.Expr):
                        holds = self.emit(f"icmp sgt i64 {self.size(condition)}, 0")
                    else:
                        holds = self.scalar(condition)
                    with self.only_if(holds):
                        self.statements(inner)
                case ir.Watch(status):
                    self.do(f"call void {self.member(_WATCH)}(ptr {self.address(status)})")
                case ir.Call():
                    self.call(statement)
                case ir.Return():
                    self.do("ret void")
                    self.begin(self.fresh("unreached"))

    def bind(self, symbol: dims.Expr, name: str) -> None:
        self.names[symbol] = name
        self.age.update(dict.fromkeys(symbol.symbols, self.count))

    def words(self, count: int) -> str:
        name = self.fresh("%stack")
        self.stack.append(f"  {name} = alloca [{count} x i64]")
        return name

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        then, after = self.fresh("then"), self.fresh("after")
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self.begin(then)
        with self.scope():
            yield
        self.do(f"br label %{after}")
        self.begin(after)

    def loop(self, loop: ir.For) -> None:
        start, stop, step = map(self.size, (loop.start, loop.stop, loop.step))
        carried = [x for x in dict.fromkeys(_assigned(loop.body)) if x.name in self.names]
        initial = [self.names[register.name] for register in carried]
        head, body, after, before = self.fresh("head"), self.fresh("body"), self.fresh("after"), self.block
        self.do(f"br label %{head}")
        self.begin(head)
        phis, counter = len(self.lines), self.fresh("%i")
        current = [self.fresh("%carried") for _ in carried]
        self.names.update(zip((register.name for register in carried), current))
        with self.scope():
            going = self.emit(f"icmp slt i64 {counter}, {stop}")
            if loop.only_while is not None:
                going = self.emit(f"and i1 {going}, {self.scalar(loop.only_while)}")
            self.do(f"br i1 {going}, label %{body}, label %{after}")
            self.begin(body)
            self.calling_loops += (calls := _has_calls(loop.body))
            is_hidden = calls and self.calling_loops > _MOST_REDUCED_LOOPS
            self.bind(loop.counter, self.emit(_HIDDEN.format(counter)) if is_hidden else counter)
            self.statements(loop.body)
            following = [self.emit(f"add nsw i64 {counter}, {step}"), *(self.names[r.name] for r in carried)]
        self.do(f"br label %{head}")
        types = ["i64", *(vector_type(register.dtype, register.lanes) for register in carried)]
        self.lines[phis:phis] = [
            f"  {name} = phi {type} [{first}, %{before}], [{again}, %{self.block}]"
            for name, type, first, again in zip([counter, *current], types, [start, *initial], following)
        ]
        self.begin(after)

    def call(self, call: ir.Call) -> None:
        name = self.module.define(call.function)
        arguments = [f"ptr {self.address(x)}" for x in call.pointers]
        arguments += [f"i64 {self.size(x)}" for x in call.sizes]
        if not call.function.shares:
            self.do(f"call void @{name}({', '.join(arguments)})")
            return
        parts = self.size(call.parts)
        with self.only_if(self.emit(f"icmp sle i64 {parts}, 1")):
            self.do(f"call void @{name}({', '.join([*arguments, 'i64 0', 'i64 1'])})")
        with self.only_if(self.emit(f"icmp sgt i64 {parts}, 1")):
            words = self.words(len(arguments))
            for index, argument in enumerate(arguments):
                self.do(f"store {argument}, ptr {self.emit(f'getelementptr i64, ptr {words}, i64 {index}')}")
            given = f"ptr {self.member(_POOL)}, ptr @{name}.task, ptr {words}, i64 {parts}"
            if watch := call.while_waiting:
                given += f", ptr {self.member(_WATCH)}, ptr {self.address(watch.status)}"
            self.do(f"call void {self.member(_RUN_WATCHED if watch else _RUN)}({given})")

    def member(self, word: int) -> str:
        return self.emit(f"load ptr, ptr {self.beyond(self.names[ir.TEAM], str(word), INT)}")

    def size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        if dim not in self.names:
            total = None
            # Outer symbols first, so that each partial sum can leave as many loops as possible.
            for monomial, factor in sorted(
                dim.terms, key=lambda term: max(map(self.atom_age, term[0]), default=-1)
            ):
                term = None if factor == 1 and monomial else str(factor)
                for atom in sorted(monomial, key=self.atom_age):
                    value = self.atom(atom)
                    term = value if term is None else self.emit(f"mul nsw i64 {term}, {value}")
                total = term if total is None else self.emit(f"add nsw i64 {total}, {term}")
            assert total is not None
            self.names[dim] = total
        return self.names[dim]

    def atom_age(self, atom: dims.Atom) -> int:
        return max(self.age.get(symbol, 0) for symbol in dims.from_atom(atom).symbols)

    def atom(self, atom: dims.Atom) -> str:
        key = dims.from_atom(atom)
        if isinstance(atom, dims.Call) and key not in self.names:
            left, right = self.size(atom.left), self.size(atom.right)
            if atom.function != "floordiv":
                self.names[key] = self.emit(f"call i64 @llvm.s{atom.function}.i64(i64 {left}, i64 {right})")
            elif isinstance(atom.right, int) and atom.right.bit_count() == 1:
                self.names[key] = self.emit(f"ashr i64 {left}, {atom.right.bit_length() - 1}")
            elif dims.at_least(atom.left, 0) and dims.at_least(atom.right, 1):
                self.names[key] = self.emit(f"udiv i64 {left}, {right}")
            else:
                self.names[key] = self.emit(f"call i64 @rnnc.floordiv(i64 {left}, i64 {right})")
        return self.names[key]

    def address(self, address: ir.Address) -> str:
        fixed = sum(factor for monomial, factor in dims.terms(address.offset) if not monomial)
        key = (address.pointer, address.offset - fixed, address.dtype)
        if key not in self.names:
            self.names[key] = self.beyond(self.names[address.pointer], self.size(key[1]), address.dtype)
        return self.beyond(self.names[key], str(fixed), address.dtype)

    def beyond(self, pointer: str, offset: str, dtype: Element) -> str:
        if offset == "0":
            return pointer
        return self.emit(f"getelementptr {STORED[dtype]}, ptr {pointer}, i64 {offset}")

    def scalar(self, value: ir.Vector) -> str:
        return self.emit(f"extractelement {vector_type(value.dtype, 1)} {self.vector(value)}, i32 0")

    def spread(self, scalar: str, type: str, lanes: int) -> str:
        one = self.emit(f"insertelement <1 x {type}> poison, {type} {scalar}, i32 0")
        return self.lanes_of(one, type, 1, [0] * lanes)

    def lanes_of(self, vector: str, type: str, lanes: int, chosen: list[int], second: str = "poison") -> str:
        mask = ", ".join(f"i32 {lane}" for lane in chosen)
        whole = f"<{lanes} x {type}>"
        return self.emit(f"shufflevector {whole} {vector}, {whole} {second}, <{len(chosen)} x i32> <{mask}>")

    def vector(self, value: ir.Vector) -> str:
        match value:
            case ir.Register(name):
                return self.names[name]
            case ir.Number(number, dtype):
                return splat(number, dtype)
            case ir.Clock():
                counter = "cycle" if self.module.target.architecture == "x86_64" else "steady"
                return self.spread(self.emit(f"call i64 @llvm.read{counter}counter()"), "i64", 1)
            case ir.Ticket(address):
                return self.spread(self.emit(counters.TICKET.format(self.address(address))), "i64", 1)
            case ir.Await(address, least, looks, gives_way):
                operands = self.address(address), self.size(least), self.size(looks)
                call = counters.AWAIT.format(*operands, self.member(_GIVE_WAY) if gives_way else "null")
                return self.spread(self.emit(call), "i64", 1)
            case ir.Load():
                return self.load(value)
            case ir.Ramp(start, stride, lanes):
                first, type = self.spread(self.size(start), "i64", lanes), vector_type(INT, lanes)
                if stride == 0:
                    return first
                counts = ", ".join(f"i64 {lane}" for lane in range(lanes))
                steps = self.emit(f"mul {type} {self.spread(self.size(stride), 'i64', lanes)}, <{counts}>")
                return self.emit(f"add {type} {first}, {steps}")
            case ir.Shuffle(operands, chosen):
                first, *second = map(self.vector, operands)
                return self.lanes_of(first, SCALARS[value.dtype], operands[0].lanes, list(chosen), *second)
            case ir.Compute("convert", (operand,), dtype, lanes):
                name = self.vector(operand)
                return integers.convert(self.emit, self.module.target, name, operand.dtype, dtype, lanes)
            case ir.Compute("dot", operands):
                codes, weights, total = map(self.vector, operands)
                return integers.dot(self.emit, self.module.target, codes, weights, total, operands[0].dtype)
            case ir.Compute(function, operands, _, lanes):
                names = list(map(self.vector, operands))
                return instructions.compute(self.emit, function, names, operands[-1].dtype, lanes)
            case ir.Fold(function, operand):
                return self.fold(function, self.vector(operand), operand.dtype, operand.lanes)

    def fold(self, function: str, vector: str, dtype: Element, lanes: int) -> str:
        """By halves, in a fixed order."""
        if lanes == 1:
            return vector
        type, half = SCALARS[dtype], 1 << (lanes - 1).bit_length() - 1
        low, high = (self.lanes_of(vector, type, lanes, list(r)) for r in (range(half), range(half, lanes)))
        if 2 * half == lanes:
            return self.fold(
                function, instructions.compute(self.emit, function, [low, high], dtype, half), dtype, half
            )
        folded = [self.fold(function, low, dtype, half), self.fold(function, high, dtype, lanes - half)]
        return instructions.compute(self.emit, function, folded, dtype, 1)

    def load(self, load: ir.Load) -> str:
        dtype, lanes = load.dtype, load.lanes
        type, pointer = STORED[dtype], self.address(load.address)
        whole, aligned = f"<{lanes} x {type}>", f"align {dtype.numpy.itemsize}"
        if load.offsets is None and (load.stride == 1 or lanes == 1):
            result = self.emit(f"load {whole}, ptr {pointer}, {aligned}")
        elif load.offsets is None and load.stride == 0:
            result = self.spread(self.emit(f"load {type}, ptr {pointer}"), type, lanes)
        else:
            result, offsets = "poison", None if load.offsets is None else self.vector(load.offsets)
            for lane in range(lanes):
                place = self.beyond(pointer, self.size(lane * load.stride), dtype)
                if offsets is not None:
                    place = self.beyond(
                        place, self.emit(f"extractelement <{lanes} x i64> {offsets}, i32 {lane}"), dtype
                    )
                element = self.emit(f"load {type}, ptr {place}")
                result = self.emit(f"insertelement {whole} {result}, {type} {element}, i32 {lane}")
        return self.emit(f"icmp ne {whole} {result}, zeroinitializer") if dtype == BOOL else result

    def store(self, address: ir.Address, value: ir.Vector, stride: Dim) -> None:
        dtype, lanes, vector = value.dtype, value.lanes, self.vector(value)
        type, pointer = STORED[dtype], self.address(address)
        whole = f"<{lanes} x {type}>"
        if dtype == BOOL:
            vector = self.emit(f"zext {vector_type(BOOL, lanes)} {vector} to {whole}")
        if stride == 1 or lanes == 1:
            self.do(f"store {whole} {vector}, ptr {pointer}, align {dtype.numpy.itemsize}")
            return
        for lane in range(lanes):
            element = self.emit(f"extractelement {whole} {vector}, i32 {lane}")
            self.do(f"store {type} {element}, ptr {self.beyond(pointer, self.size(lane * stride), dtype)}")


def _has_calls(body: list[ir.Statement]) -> bool:
    return any(type(x) is ir.Call or (isinstance(x, ir.For | ir.If) and _has_calls(x.body)) for x in body)


def _assigned(body: list[ir.Statement]) -> Iterator[ir.Register]:
    for statement in body:
        if isinstance(statement, ir.Set):
            yield statement.register
        elif isinstance(statement, ir.For):
            yield from _assigned(statement.body)
