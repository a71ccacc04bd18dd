"""Rewrites a kernel's LLVM IR for an AMD GPU as LLVM IR for x86-64.

Each amdgcn intrinsic and each access to memory becomes a call of the C runtime. Whatever is not
understood raises NotEmulated. The result's `entry` takes an array with 8 bytes for each argument.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count

from . import syntax
from .contraction import contracted
from .errors import NotEmulated
from .intrinsics import NO_EFFECT, Routine, routine_for
from .syntax import NAME, TYPE, Operand, byte_size, constant, like, mangled, operand, shape, split

_GLOBAL, _LDS = "ptr addrspace(1)", "ptr addrspace(3)"
_UNCHECKED = ("ptr addrspace(4)", "ptr addrspace(5)")  # The compiler's own constants and stack.
_RESOURCE = "ptr addrspace(8)"
_VALUE_BYTES, _STAGED_BYTES = 64, 1024  # As in runtime.h and memory.c.
_INSTRUCTION = re.compile(rf"(?:({NAME}) = )?(\w+) ?(.*)")
_CALL = re.compile(rf"(?:fastcc )?({TYPE}) @([\w.]+)\((.*)\)")
_BARRIER = re.compile(r"call void @llvm\.amdgcn\.(s\.barrier(\.signal|\.wait)?|wave\.barrier)\(")
_BUFFER_ATOMIC = re.compile(r"llvm\.amdgcn\.raw\.ptr\.buffer\.atomic\.(\w+)\.\w+")
_ATOMICS = {"swap": "xchg", "smin": "min", "smax": "max"} | {
    op: op for op in ("add", "sub", "umin", "umax", "and", "or", "xor", "fadd", "fmin", "fmax")
}
# A GPU always fuses a fmuladd, and its minimum and maximum put -0 below +0.
_RENAMED = {"fmuladd": "fma", "maxnum": "maximumnum", "minnum": "minimumnum"}
_PREAMBLE = """\
target triple = "x86_64-pc-linux-gnu"
@staged = external global i8
declare void @meet(ptr, ptr)
declare ptr @lds_address(i32, i32)
declare ptr @global_load_address(ptr, i32, i32)
declare ptr @global_atomic_address(ptr, i32, i32)
declare void @global_store(ptr, i32, i32)"""


def translate(llir: str, arch: str, *, fuses: bool) -> str:
    """`fuses` is Triton's enable_fp_fusion."""
    translator, lines = _Translator(arch), [_PREAMBLE]
    body: list[str] | None = None
    for line in filter(None, map(syntax.plain, llir.splitlines())):
        if line.startswith("define "):
            lines += _header(line)
            body = []
        elif body is not None and line == "}":
            lines += [*translator.function(contracted(body, arch) if fuses else body), "}"]
            body = None
        elif body is not None:
            body.append(line)
        elif line.startswith(("@", "%")) and not line.startswith("@global_smem "):
            lines.append(line)
    # An LDS pointer is an offset. Other address spaces are all the same memory here.
    text = "\n".join([*lines, *translator.definitions()]).replace("@global_smem", "null")
    return re.sub(r",? addrspace\(\d\)", "", text.replace(_RESOURCE, "<2 x i64>")) + "\n"


def _header(line: str) -> list[str]:
    found = re.fullmatch(r"define amdgpu_kernel void @[\w.]+\((.*)\)[^()]* \{", line)
    if not found:
        return [line]
    kinds = [operand(text).type for text in split(found[1])]
    lines = ["define void @entry(ptr %arguments) {"]
    for index, kind in enumerate(kinds):
        lines.append(f"%at{index} = getelementptr i64, ptr %arguments, i32 {index}")
        lines.append(f"%a{index} = load {kind}, ptr %at{index}")
    arguments = ", ".join(f"{kind} %a{index}" for index, kind in enumerate(kinds))
    lines += [f"call void @kernel.body({arguments})", "ret void", "}"]
    return [*lines, f"define internal void @kernel.body({found[1]}) {{"]


class _Translator:
    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._lines: list[str] = []
        self._numbers = count()
        self._stubs: dict[tuple[Routine, str, tuple[str, ...]], str] = {}

    def function(self, body: Sequence[str]) -> list[str]:
        self._lines = []
        for index, line in enumerate(body):
            if line.startswith("fence "):
                # Lanes run one after another, so they must meet to see each other's stores.
                if not any(map(_BARRIER.match, body[max(index - 1, 0) : index + 2])):
                    self._lines.append(self._call(Routine("wave_barrier", meets=True), "void", []))
                continue
            found = _INSTRUCTION.fullmatch(line)
            if not found or line.endswith(":"):
                self._lines.append(line)
            elif text := self._instruction(found[2], found[3]):
                self._lines.append(f"{found[1]} = {text}" if found[1] else text)
        return self._lines

    def _let(self, text: str) -> str:
        self._lines.append(f"{(name := f'%emulated.{next(self._numbers)}')} = {text}")
        return name

    def _instruction(self, op: str, rest: str) -> str:
        """What takes its place, if anything. The lines that this needs first are added."""
        match op:
            case "call":
                return self._any_call(rest)
            case "load" | "store" | "atomicrmw" | "cmpxchg":
                return self._access(op, rest)
            case "sdiv" | "udiv" | "srem" | "urem":
                return self._division(op, rest)
            case "fptosi" | "fptoui":
                return self._to_integer(op, rest)
            case "addrspacecast":
                raise NotEmulated(f"flat pointers are not emulated: {op} {rest}")
        return f"{op} {rest}"

    def _access(self, op: str, rest: str) -> str:
        parts = split(re.sub(r"^(atomic |volatile |weak )+", "", rest))
        align = int(parts.pop().removeprefix("align "))
        parts[-1] = re.sub(
            r"( (unordered|monotonic|acquire|release|acq_rel|seq_cst))+$", "", parts[-1]
        )
        if op == "load":
            kind, pointer = parts[0], operand(parts[1])
            return f"load {kind}, ptr {self._address(pointer, kind, align, 'load')}, align 1"
        if op == "store":
            value, pointer = map(operand, parts)
            if pointer.type != _GLOBAL:
                return (
                    f"store {value}, ptr {self._address(pointer, value.type, align, '')}, align 1"
                )
            if (size := byte_size(value.type)) > _STAGED_BYTES:
                raise NotEmulated(f"a store of {value.type} is too wide")
            self._lines.append(f"store {value}, ptr @staged, align 1")
            return f"call void @global_store({pointer}, i32 {size}, i32 {align})"
        how, parts[0] = parts[0].split(" ", 1) if op == "atomicrmw" else ("", parts[0])
        pointer, *values = map(operand, parts)
        address = self._address(pointer, values[0].type, align, "atomic")
        return _atomic(how, address, values)

    def _address(self, pointer: Operand, kind: str, align: int, access: str) -> str:
        """Where the access really goes, once the runtime has checked it."""
        if pointer.type in _UNCHECKED:
            return pointer.value
        size = byte_size(kind)
        if pointer.type == _LDS:
            offset = self._let(f"ptrtoint {pointer} to i32")
            return self._let(f"call ptr @lds_address(i32 {offset}, i32 {size})")
        if pointer.type != _GLOBAL:
            raise NotEmulated(f"an access through {pointer.type} is not emulated")
        return self._let(f"call ptr @global_{access}_address({pointer}, i32 {size}, i32 {align})")

    def _division(self, op: str, rest: str) -> str:
        """x86 traps where a GPU gives a number of no meaning, as it does in masked lanes."""
        first, divisor = split(rest.removeprefix("exact "))
        kind, dividend = operand(first)
        if not divisor.startswith("%"):
            return f"{op} {rest}"
        flags = like(kind, "i1")

        def equals(value: str, number: int) -> str:
            return self._let(f"icmp eq {kind} {value}, {constant(kind, number)}")

        traps = equals(divisor, 0)
        if op.startswith("s"):
            least = -(1 << syntax.bit_width(shape(kind)[1]) - 1)
            overflows = self._let(f"and {flags} {equals(dividend, least)}, {equals(divisor, -1)}")
            traps = self._let(f"or {flags} {traps}, {overflows}")
        safe = self._let(f"select {flags} {traps}, {kind} {constant(kind, 1)}, {kind} {divisor}")
        return f"{op} {kind} {dividend}, {safe}"

    def _to_integer(self, op: str, rest: str) -> str:
        """A GPU converts to 32 bits or more, saturates, and turns NaN into 0."""
        source, _, target = rest.rpartition(" to ")
        wide = target if syntax.bit_width(shape(target)[1]) >= 32 else like(target, "i32")
        name = f"llvm.{op}.sat.{mangled(wide)}.{mangled(operand(source).type)}"
        call = f"call {wide} @{name}({source})"
        return call if wide == target else f"trunc {wide} {self._let(call)} to {target}"

    def _any_call(self, rest: str) -> str:
        if not (found := _CALL.fullmatch(rest)):
            raise NotEmulated(f"inline assembly and indirect calls are not emulated: {rest}")
        result, name, operands = found[1], found[2], [operand(x) for x in split(found[3])]
        if atomic := _BUFFER_ATOMIC.fullmatch(name):
            return self._buffer_atomic(atomic[1], result, operands)
        if (short := name.removeprefix("llvm.amdgcn.")) != name:
            if NO_EFFECT.fullmatch(short):
                return ""
            return self._call(routine_for(short, result, operands, self._arch), result, operands)
        if name in ("llvm.trap", "llvm.debugtrap"):
            return self._call(Routine("trap"), result, [])
        if name.startswith(("llvm.assume", "llvm.lifetime.", "llvm.experimental.noalias.")):
            return ""
        if name.startswith("llvm.canonicalize."):  # It only quiets NaN, and can crash clang 22.
            return f"bitcast {operands[0]} to {result}"
        if name.startswith("llvm.frexp.v"):
            return self._frexp_by_lane(result, operands[0])
        if name.startswith("llvm.") and any("ptr" in x.type for x in operands):
            raise NotEmulated(f"{name} is not emulated: its accesses would go unchecked")
        # What is left means the same on every target, or is defined in this module.
        renamed = ".".join(_RENAMED.get(word, word) for word in name.split("."))
        return f"call {rest.replace(name, renamed, 1)}"

    def _frexp_by_lane(self, result: str, vector: Operand) -> str:
        """clang 22 crashes on the vector form."""
        (count, element), kinds = shape(vector.type), split(result[1:-1])
        pair, parts = f"{{ {element}, i32 }}", ["poison", "poison"]
        for lane in range(count):
            value = self._let(f"extractelement {vector}, i32 {lane}")
            both = self._let(f"call {pair} @llvm.frexp.{mangled(element)}.i32({element} {value})")
            for side, kind in enumerate(kinds):
                part = f"{shape(kind)[1]} {self._let(f'extractvalue {pair} {both}, {side}')}"
                parts[side] = self._let(f"insertelement {kind} {parts[side]}, {part}, i32 {lane}")
        first = self._let(f"insertvalue {result} poison, {kinds[0]} {parts[0]}, 0")
        return f"insertvalue {result} {first}, {kinds[1]} {parts[1]}, 1"

    def _buffer_atomic(self, how: str, result: str, operands: Sequence[Operand]) -> str:
        if how != "cmpswap" and how not in _ATOMICS:
            raise NotEmulated(f"the buffer atomic {how} is not emulated")
        values = operands[: 2 if how == "cmpswap" else 1]
        routine = Routine("buffer_atomic_address", (byte_size(result), len(values)))
        address = self._let(self._call(routine, "ptr", operands))
        if how != "cmpswap":
            return _atomic(_ATOMICS[how], address, values)
        return f"extractvalue {{ {result}, i1 }} {self._let(_atomic('', address, values[::-1]))}, 0"

    def _call(self, routine: Routine, result: str, operands: Sequence[Operand]) -> str:
        key = routine, result, tuple(x.type for x in operands)
        stub = self._stubs.setdefault(key, f"stub.{len(self._stubs)}")
        arguments = ", ".join([f"i32 {next(self._numbers)}", *map(str, operands)])
        return f"call {result} @{stub}({arguments})"

    def definitions(self) -> list[str]:
        functions = sorted({routine.function for routine, _, _ in self._stubs})
        stubs = [line for key, name in self._stubs.items() for line in _stub(name, *key)]
        return [*(f"declare void @{name}(ptr)" for name in functions), *stubs]


def _atomic(how: str, address: str, values: Sequence[Operand]) -> str:
    """`how` is empty for a compare and swap."""
    rest = f"ptr {address}, {', '.join(map(str, values))} monotonic"
    return f"atomicrmw {how} {rest}" if how else f"cmpxchg {rest} monotonic"


def _stub(name: str, routine: Routine, result: str, kinds: Sequence[str]) -> list[str]:
    """A function that fills a `Call` of runtime.h, hands it over, and returns its result."""
    parameters = "".join(f", {kind} %in{index}" for index, kind in enumerate(kinds))
    lines = [
        f"define internal {result} @{name}(i32 %site{parameters}) {{",
        f"%call = alloca [{(2 + len(kinds)) * _VALUE_BYTES} x i8], align 16",
    ]

    def put(offset: int, value: str) -> None:
        lines.append(f"%at{offset} = getelementptr i8, ptr %call, i32 {offset}")
        lines.append(f"store {value}, ptr %at{offset}, align 4")

    for index, number in enumerate(["%site", *map(int, routine.form)]):
        put(4 * index, f"i32 {number}")
    for index, kind in enumerate(kinds):
        value = f"{kind} %in{index}"
        if byte_size(kind) > _VALUE_BYTES:
            raise NotEmulated(f"an operand of type {kind} is too wide")
        if kind in ("i1", "i8", "i16"):
            lines.append(f"%wide{index} = zext {value} to i32")
            value = f"i32 %wide{index}"
        put((2 + index) * _VALUE_BYTES, value)
    if routine.meets:
        lines.append(f"call void @meet(ptr %call, ptr @{routine.function})")
    else:
        lines.append(f"call void @{routine.function}(ptr %call)")
    if result == "void":
        return [*lines, "ret void", "}"]
    lines.append(f"%at = getelementptr i8, ptr %call, i32 {_VALUE_BYTES}")
    return [*lines, f"%out = load {result}, ptr %at, align 4", f"ret {result} %out", "}"]
