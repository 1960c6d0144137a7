"""Kernels are Python functions that run once and leave LLVM instructions behind.

Arithmetic on a `Value`, and `code.range` and `code.when`, happen when the kernel runs. All else,
such as a plain `for`, happens while it is written, and so is unrolled. LLVM spreads a vector of
any length over the processor's registers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from llvmlite import ir


class _BFloat16(ir.Type):  # type: ignore[misc]
    intrinsic_name = "bf16"

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16)

    def __hash__(self) -> int:
        return hash(_BFloat16)


INT, WORD, HALF_WORD, BYTE = (ir.IntType(bits) for bits in (64, 32, 16, 8))
FLOAT, BFLOAT, VOID = ir.FloatType(), _BFloat16(), ir.VoidType()
_ADDRESS = ir.PointerType()
_BYTES = {INT: 8, WORD: 4, FLOAT: 4, HALF_WORD: 2, BFLOAT: 2, BYTE: 1}
LINE_WORDS = 16
"""In a cache line."""

Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


def _operator(
    on_integers: str, on_floats: str = "", *, swapped: bool = False
) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        pair = self.alike(other)[:: -1 if swapped else 1]
        if self.element == FLOAT:
            return Value(
                self.code, getattr(self.code.builder, on_floats)(*pair, flags=["contract"])
            )
        return Value(self.code, getattr(self.code.builder, on_integers)(*pair))

    return apply


class Value:
    """A number or a vector. Where the two meet, the number is repeated in every lane."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = getattr(raw.type, "element", raw.type)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swapped=True)
    __mod__, __lshift__, __rshift__ = _operator("urem"), _operator("shl"), _operator("lshr")

    def __lt__(self, other: Number) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Number) -> "Value":
        return self._compare(">", other)

    def equals(self, other: Number) -> "Value":
        return self._compare("==", other)

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the kernel runs. Use code.when.")

    def choose(self, if_true: "Value", if_false: Number) -> "Value":
        return Value(self.code, self.code.builder.select(self.raw, *if_true.alike(if_false)))

    def at_least(self, least: Number) -> "Value":
        """NaN stays NaN, here and in `at_most`."""
        bound = Value(self.code, self.alike(least)[1])
        return (self < bound).choose(bound, self)

    def at_most(self, most: Number) -> "Value":
        bound = Value(self.code, self.alike(most)[1])
        return (self > bound).choose(bound, self)

    def sum(self) -> "Value":
        name, zero = f"llvm.vector.reduce.fadd.v{self.lanes}f32", self.code.constant(-0.0)
        return self.code.call(name, FLOAT, zero, self, assuming=["reassoc"])

    def max(self) -> "Value":
        name = f"llvm.vector.reduce.fmax.v{self.lanes}f32"
        return self.code.call(name, FLOAT, self, assuming=["nnan"])

    def sqrt(self) -> "Value":
        return self.code.call("llvm.sqrt.f32", FLOAT, self)

    def rounded(self) -> "Value":
        return self.code.call(f"llvm.rint.v{self.lanes}f32", self.raw.type, self)

    def to(self, element: Any) -> "Value":
        """The same numbers in another type. Only bytes count as unsigned."""
        builder = self.code.builder
        if FLOAT in (self.element, element):
            convert = builder.sitofp if element == FLOAT else builder.fptosi
        else:
            convert = builder.zext if self.element == BYTE else builder.trunc
        return Value(self.code, convert(self.raw, _type(element, self.lanes)))

    def bits_as(self, element: Any) -> "Value":
        lanes = self.lanes * _BYTES[self.element] // _BYTES[element]
        return Value(self.code, self.code.builder.bitcast(self.raw, _type(element, lanes)))

    def pick(self, lanes: Iterable[int], following: Number = 0) -> "Value":
        """A vector of these lanes. Those past the end are the lanes of `following`."""
        order = list(lanes)
        mask = ir.Constant(_type(WORD, len(order)), order)
        return Value(self.code, self.code.builder.shuffle_vector(*self.alike(following), mask))

    def repeat(self, lanes: int) -> "Value":
        empty = ir.Constant(_type(self.element, 1), ir.Undefined)
        single = self.code.builder.insert_element(empty, self.raw, WORD(0))
        return Value(self.code, single).pick([0] * lanes)

    def alike(self, other: Number) -> tuple[Any, Any]:
        """Both as LLVM values of one type."""
        if not isinstance(other, Value):
            return self.raw, self.code.constant(other, self.element, self.lanes).raw
        lanes = max(self.lanes, other.lanes)
        first, second = (v if v.lanes == lanes else v.repeat(lanes) for v in (self, other))
        return first.raw, second.raw

    def _compare(self, relation: str, other: Number) -> "Value":
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.element == FLOAT else builder.icmp_signed
        return Value(self.code, compare(relation, *self.alike(other)))


class Pointer:
    """Bfloat16 is a format for memory alone: it is read as float32, and rounded when written."""

    def __init__(self, code: "Code", raw: Any, element: Any) -> None:
        self.code, self.raw, self.element = code, raw, element

    def __add__(self, count: Index) -> "Pointer":
        steps = count.raw if isinstance(count, Value) else INT(count)
        raw = self.code.builder.gep(self.raw, [steps], source_etype=self.element)
        return Pointer(self.code, raw, self.element)

    def __getitem__(self, at: Index) -> Value:
        return self.load(at, 0)

    def __setitem__(self, at: Index, value: Value) -> None:
        raw = value.raw
        if self.element == BFLOAT:
            raw = self.code.builder.fptrunc(raw, _type(BFLOAT, value.lanes))
        self.code.builder.store(raw, (self + at).raw, align=_BYTES[self.element])

    def load(self, at: Index, lanes: int) -> Value:
        builder, kind = self.code.builder, _type(self.element, lanes)
        raw = builder.load((self + at).raw, typ=kind, align=_BYTES[self.element])
        if self.element == BFLOAT:
            raw = builder.fpext(raw, _type(FLOAT, lanes))
        return Value(self.code, raw)

    def read(self, count: int) -> list[Value]:
        return [self[at] for at in range(count)]

    def to(self, element: Any) -> "Pointer":
        return Pointer(self.code, self.raw, element)

    def unless(self, condition: Value, other: "Pointer") -> "Pointer":
        raw = self.code.builder.select(condition.raw, other.raw, self.raw)
        return Pointer(self.code, raw, self.element)

    def prefetch(self) -> None:
        """Into the second-level cache. It is harmless at any address."""
        options = (self.code.constant(number, WORD) for number in (0, 2, 1))
        self.code.call("llvm.prefetch.p0", VOID, self, *options)

    def take_next(self) -> Value:
        """Count up by one, and return the count before, which no other thread gets."""
        return Value(self.code, self.code.builder.atomic_rmw("add", self.raw, INT(1), "monotonic"))


class Variable:
    """A value that a loop or a condition changes."""

    def __init__(self, initial: Value) -> None:
        self._lanes = initial.lanes
        self._place = initial.code.scratch(initial.element, initial.lanes or 1)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.load(0, self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._place[0] = value


class Code:
    """One function that takes a pointer to integers. It is whole after `end`."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(VOID, [_ADDRESS]), name)
        self.argument = Pointer(self, function.args[0], INT)
        self._entry = ir.IRBuilder(function.append_basic_block())
        self._start = function.append_basic_block()
        self.builder = ir.IRBuilder(self._start)

    def end(self) -> None:
        self._entry.branch(self._start)
        self.builder.ret_void()

    def constant(self, number: float, element: Any = None, lanes: int = 0) -> Value:
        element = element or (INT if isinstance(number, int) else FLOAT)
        number = float(number) if element == FLOAT else number
        return Value(self, ir.Constant(_type(element, lanes), [number] * lanes or number))

    def pointer(self, address: Value, element: Any) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.raw, _ADDRESS), element)

    def scratch(self, element: Any, count: int) -> Pointer:
        """On the thread's stack."""
        place = self._entry.alloca(ir.ArrayType(element, count))
        place.align, place.type = 4 * LINE_WORDS, _ADDRESS
        return Pointer(self, place, element)

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter = Variable(start if isinstance(start, Value) else self.constant(start))
        for at in self.until(lambda: counter.value, stop):
            yield at
            counter.value = at + step

    def until(self, following: Callable[[], Value], stop: Index) -> Iterator[Value]:
        """A loop over the numbers that `following` gives, while they are below `stop`."""
        builder = self.builder
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        at = following()
        builder.cbranch((at < stop).raw, body, after)
        builder.position_at_end(body)
        yield at
        builder.branch(test)
        builder.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        branch: AbstractContextManager[object] = self.builder.if_then(condition.raw)
        return branch

    def call(
        self, name: str, returns: Any, *arguments: Value | Pointer, assuming: Sequence[str] = ()
    ) -> Value:
        """An LLVM intrinsic, or a function of a loaded library."""
        raw = [argument.raw for argument in arguments]
        signature = ir.FunctionType(returns, [each.type for each in raw])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, raw, fastmath=assuming))


def _type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element
