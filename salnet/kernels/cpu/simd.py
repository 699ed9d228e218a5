"""Explicit SIMD code inside kernels, for shuffles and reductions that LLVM does not vectorize.

A vector may have any number of lanes: LLVM splits it over the processor's registers.
"""

from collections.abc import Callable, Iterable
from functools import partialmethod
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

INT8, INT16, INT32, FLOAT32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


class Vector:
    """An LLVM vector, whose operators emit code. Numbers and one-lane vectors are broadcast."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.dtype, self.lanes = value.type.element, value.type.count

    def _emit(self, instruction: str, *operands: object) -> "Vector":
        return Vector(self.builder, getattr(self.builder, instruction)(*operands))

    def _apply(self, instruction: str, other: "Vector | float") -> "Vector":
        prefix = "f" if self.dtype == FLOAT32 else ""
        return self._emit(prefix + instruction, self.value, self.broadcast(other).value)

    def _select(self, comparison: str, other: "Vector | float") -> "Vector":
        compare = self.builder.fcmp_ordered if self.dtype == FLOAT32 else self.builder.icmp_signed
        operands = self.value, self.broadcast(other).value
        return self._emit("select", compare(comparison, *operands), *operands)

    __add__, __sub__ = partialmethod(_apply, "add"), partialmethod(_apply, "sub")
    __mul__, __truediv__ = partialmethod(_apply, "mul"), partialmethod(_apply, "div")
    __and__, __or__ = partialmethod(_apply, "and_"), partialmethod(_apply, "or_")
    minimum, maximum = partialmethod(_select, "<"), partialmethod(_select, ">")

    def broadcast(self, other: "Vector | float") -> "Vector":
        """Return `other` with this vector's number of lanes."""
        if isinstance(other, Vector):
            return other.shuffle([0] * self.lanes) if other.lanes == 1 else other
        return Vector(self.builder, self.value.type([other] * self.lanes))

    def shuffle(self, indices: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Return the lanes at `indices` of this vector followed by `other`."""
        indices = list(indices)
        mask = ir.VectorType(INT32, len(indices))(indices)
        return self._emit("shuffle_vector", self.value, (other or self).value, mask)

    def reduce(self, operator: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """Combine all lanes into one with the binary `operator`."""
        if (half := self.lanes // 2) == 0:
            return self
        halves = self.shuffle(range(half)), self.shuffle(range(half, self.lanes))
        return operator(*halves).reduce(operator)

    def sum(self) -> "Vector":
        """Return the sum of the lanes."""
        return self.reduce(Vector.__add__)

    def sqrt(self) -> "Vector":
        """Return each lane's square root."""
        return self.call(f"sqrt.v{self.lanes}f32")

    def astype(self, dtype: ir.Type) -> "Vector":
        """Convert to `dtype`. Floats are rounded toward zero, and integers are truncated."""
        cast = "fptosi" if self.dtype == FLOAT32 else "sitofp" if dtype == FLOAT32 else "trunc"
        return self._emit(cast, self.value, ir.VectorType(dtype, self.lanes))

    def view(self, dtype: ir.Type, lanes: int = 0) -> "Vector":
        """Reinterpret the bits as `lanes` lanes of `dtype`, by default as many as now."""
        return self._emit("bitcast", self.value, ir.VectorType(dtype, lanes or self.lanes))

    def call(self, name: str, *others: "Vector", result_type: ir.Type = None) -> "Vector":
        """Call the intrinsic `llvm.<name>`. `result_type` defaults to this vector's."""
        operands = [vector.value for vector in (self, *others)]
        result = _call_intrinsic(self.builder, name, result_type or self.value.type, operands)
        return Vector(self.builder, result)


class Pointer:
    """An address in a contiguous array, without bounds checks."""

    def __init__(self, builder: ir.IRBuilder, address: ir.Value) -> None:
        self.builder, self.address, self.dtype = builder, address, address.type.pointee

    def __add__(self, offset: int | Vector) -> "Pointer":
        if isinstance(offset, int):
            index = INT32(offset)
        else:
            index = self.builder.extract_element(offset.value, INT32(0))
        return Pointer(self.builder, self.builder.gep(self.address, [index]))

    def load(self, lanes: int = 1) -> Vector:
        """Read `lanes` consecutive elements."""
        address = self.builder.bitcast(self.address, ir.VectorType(self.dtype, lanes).as_pointer())
        return Vector(self.builder, self.builder.load(address, align=1))

    def store(self, vector: Vector) -> None:
        """Write `vector` to consecutive elements."""
        address = self.builder.bitcast(self.address, vector.value.type.as_pointer())
        self.builder.store(vector.value, address, align=1)

    def prefetch(self) -> None:
        """Prefetch this cache line into L2, for reading."""
        address = self.builder.bitcast(self.address, INT32.as_pointer())
        operands = [address, INT32(0), INT32(2), INT32(1)]
        _call_intrinsic(self.builder, "prefetch.p0", ir.VoidType(), operands)


def emit_loop(count: Vector, body: Callable[..., list[Vector]], *state: Vector) -> list[Vector]:
    """Emit `for index in range(count): state = body(index, *state)`, and return the final state."""
    builder = count.builder
    slots = [cgutils.alloca_once_value(builder, vector.value) for vector in state]
    with cgutils.for_range(builder, builder.bitcast(count.value, count.dtype)) as loop:
        index = Vector(builder, builder.bitcast(loop.index, count.value.type))
        current = [Vector(builder, builder.load(slot)) for slot in slots]
        for vector, slot in zip(body(index, *current), slots, strict=True):
            builder.store(vector.value, slot)
    return [Vector(builder, builder.load(slot)) for slot in slots]


def concatenate(vectors: list[Vector]) -> Vector:
    """Join `vectors` of equal length, whose count is a power of two."""
    if (half := len(vectors) // 2) == 0:
        return vectors[0]
    first = concatenate(vectors[:half])
    return first.shuffle(range(2 * first.lanes), concatenate(vectors[half:]))


def simd_function(emit: Callable[..., None]) -> Any:
    """Make `emit` callable from kernels, with arrays as `Pointer` and numbers as `Vector`.

    It runs once, during compilation, so its Python loops are unrolled.
    """

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> None:
        arguments: list[Pointer | Vector] = []
        values = cgutils.unpack_tuple(builder, packed[0])
        for numba_type, value in zip(signature.args[0], values, strict=True):
            if isinstance(numba_type, types.Array):
                array = context.make_array(numba_type)(context, builder, value)
                arguments.append(Pointer(builder, array.data))
            else:
                scalar = builder.bitcast(value, ir.VectorType(value.type, 1))
                arguments.append(Vector(builder, scalar))
        emit(*arguments)

    def infer_signature(_: object, *argument_types: object) -> object:
        return types.none(types.StarArgTuple.from_types(argument_types)), generate_code

    return intrinsic(infer_signature)


def _call_intrinsic(
    builder: ir.IRBuilder, name: str, result_type: ir.Type, operands: list[ir.Value]
) -> ir.Value:
    signature = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, operands)
