"""SIMD vectors of float32 as Numba values.

LLVM's loop vectorizer does not keep a row of accumulators in registers across an outer loop, which
is what makes a matrix product fast. Explicit vectors also fix the order of every sum, so results do
not depend on the optimizer's choices.

Conventions:
    - A vector's `width` is a compile-time constant, and may span several registers.
    - Vectors support `+`, `-`, `*`, `/` and `.sqrt()`. A scalar operand is broadcast.
    - `memory` is a float32 array or the address of one. `index` counts float32 elements.
    - No index is bounds-checked.

Kernels call these functions without their first parameter, `builder` or `typing_context`, which
Numba supplies at compile time.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, overload_method, register_model

from hybrid_search._kernels.constants import FLOAT32_BYTES
from hybrid_search._kernels.jit import intrinsic

HAS_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
SIMD_WIDTH = 16 if HAS_AVX512 else 8
"""The number of float32 elements in one register, or in two on a CPU with 128-bit registers."""

_CACHE_LINE_BYTES = 64
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_INT32 = ir.IntType(32)


def round_up(count: int, multiple: int = SIMD_WIDTH) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return count + -count % multiple


def create_aligned_zeros(row_count: int, column_count: int) -> np.ndarray:
    """Allocate a float32 matrix of zeros that starts on a cache line.

    Args:
        row_count: The number of rows.
        column_count: The number of columns.

    Returns:
        A `[row_count, column_count]` array. Reading `2 * SIMD_WIDTH` elements past its end is safe.
    """
    size = row_count * column_count
    padding = _CACHE_LINE_BYTES // FLOAT32_BYTES + 2 * SIMD_WIDTH
    buffer = np.zeros(size + padding, np.float32)
    buffer_address = buffer.__array_interface__["data"][0]
    start = -buffer_address % _CACHE_LINE_BYTES // FLOAT32_BYTES
    return buffer[start : start + size].reshape(row_count, column_count)


class _VectorType(types.Type):
    """The Numba type of a vector of `width` float32 elements."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.llvm_type = ir.VectorType(ir.FloatType(), width)
        super().__init__(name=f"float32x{width}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `_VectorType` value as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def _create_int_vector(values: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(values)), list(values))


def _emit_broadcast(builder: Any, scalar: Any, width: int) -> Any:
    undefined_vector = ir.VectorType(scalar.type, width)(ir.Undefined)
    vector = builder.insert_element(undefined_vector, scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, _create_int_vector([0] * width))


def _call_llvm_intrinsic(
    builder: Any, name: str, vector_type: Any, return_type: Any, *arguments: Any
) -> Any:
    """Emit a call of the overload of `llvm.<name>` for `vector_type`."""
    mangled_name = f"llvm.{name}.v{vector_type.count}f32"
    if name.startswith("masked"):
        mangled_name += ".p0"  # These are also overloaded on the pointer type.
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, mangled_name)
    return builder.call(function, arguments)


def _register_elementwise(emit: Callable, python_operator: Callable | None = None) -> Any:
    """Register an element-wise operation on vectors with Numba.

    Args:
        emit: Takes an IR builder and vector operands, and returns the resulting vector.
        python_operator: The binary operator to overload. By default kernels call `emit` by name.

    Returns:
        The function that kernels call.
    """
    function: Callable = python_operator or emit

    class ElementwiseTemplate(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, argument_types: Any, keyword_types: Any) -> Any:
            for argument_type in argument_types:
                if isinstance(argument_type, _VectorType):
                    return argument_type(*argument_types)
            return None

    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def to_vector(value: Any, value_type: Any) -> Any:
            if isinstance(value_type, _VectorType):
                return value
            scalar = context.cast(builder, value, value_type, types.float32)
            return _emit_broadcast(builder, scalar, signature.return_type.width)

        return emit(builder, *map(to_vector, arguments, signature.args, strict=True))

    infer_global(function, types.Function(ElementwiseTemplate))
    if python_operator is None:
        lower_builtin(function, types.VarArg(types.Any))(lower_call)
    else:
        lower_builtin(function, _VectorType, types.Any)(lower_call)
        lower_builtin(function, types.Number, _VectorType)(lower_call)
    return function


_register_elementwise(ir.IRBuilder.fadd, operator.add)
_register_elementwise(ir.IRBuilder.fadd, operator.iadd)
_register_elementwise(ir.IRBuilder.fsub, operator.sub)
_register_elementwise(ir.IRBuilder.fsub, operator.isub)
_register_elementwise(ir.IRBuilder.fmul, operator.mul)
_register_elementwise(ir.IRBuilder.fmul, operator.imul)
_register_elementwise(ir.IRBuilder.fdiv, operator.truediv)
_register_elementwise(ir.IRBuilder.fdiv, operator.itruediv)


@_register_elementwise
def fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute `left * right + addend`, as a fused multiply-add if the CPU has one."""
    return _call_llvm_intrinsic(builder, "fmuladd", left.type, left.type, left, right, addend)


@_register_elementwise
def select_less(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` where `left < right`, and `if_false` elsewhere, including for a NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), if_true, if_false)


@_register_elementwise
def select_equal(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` where `left == right`, and `if_false` elsewhere, including for a NaN."""
    return builder.select(builder.fcmp_ordered("==", left, right), if_true, if_false)


@_register_elementwise
def rint(builder: Any, vector: Any) -> Any:
    """Round each element to the nearest integer."""
    return _call_llvm_intrinsic(builder, "rint", vector.type, vector.type, vector)


@_register_elementwise
def log(builder: Any, vector: Any) -> Any:
    """Compute the natural logarithm of each element."""
    return _call_llvm_intrinsic(builder, "log", vector.type, vector.type, vector)


@_register_elementwise
def _sqrt(builder: Any, vector: Any) -> Any:
    return _call_llvm_intrinsic(builder, "sqrt", vector.type, vector.type, vector)


@overload_method(_VectorType, "sqrt")
def _overload_sqrt(vector):  # type: ignore[no-untyped-def]  # Must match the lambda's signature.
    """Provide `vector.sqrt()`, so that one expression works for vectors and torch tensors."""
    return lambda vector: _sqrt(vector)


@_register_elementwise
def exp2_integer(builder: Any, exponent: Any) -> Any:
    """Compute `2 ** exponent` for integers from -127, which gives 0, to 128, which gives inf."""
    width = exponent.type.count
    # Adding 2²³ leaves the biased exponent in the lowest bits of the mantissa.
    offset = exponent.type([2.0**_MANTISSA_BITS + _EXPONENT_BIAS] * width)
    biased_exponent = builder.fadd(exponent, offset)
    shift = _create_int_vector([_MANTISSA_BITS] * width)
    result_bits = builder.shl(builder.bitcast(biased_exponent, shift.type), shift)
    return builder.bitcast(result_bits, exponent.type)


def _emit_pointer(
    context: Any, builder: Any, memory_type: Any, memory: Any, index: Any, pointee_type: Any
) -> Any:
    """Emit a pointer to a `pointee_type` at `memory[index]`."""
    if isinstance(memory_type, types.Integer):
        data = builder.inttoptr(memory, ir.FloatType().as_pointer())
    else:
        data = context.make_array(memory_type)(context, builder, memory).data
    return builder.bitcast(builder.gep(data, [index]), pointee_type.as_pointer())


def _emit_prefix_mask(builder: Any, count: Any, width: int) -> Any:
    """Emit a mask that is true for the first `count` of `width` elements."""
    limit = _emit_broadcast(builder, builder.trunc(count, _INT32), width)
    return builder.icmp_signed("<", _create_int_vector(range(width)), limit)


def _emit_partial_access(
    builder: Any, count: Any, width: int, emit_unmasked: Callable, emit_masked: Callable
) -> None:
    """Emit an access to `count` elements. Masks are free with AVX-512, and slow without it."""
    if HAS_AVX512:
        emit_masked()
        return
    is_full = builder.icmp_signed(">=", count, count.type(width))
    with builder.if_else(is_full) as (full_branch, partial_branch):
        with full_branch:
            emit_unmasked()
        with partial_branch:
            emit_masked()


@intrinsic
def broadcast(typing_context: Any, value: Any, width: Any) -> Any:
    """Return a vector of `width` copies of `value`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar, _ = arguments
        return _emit_broadcast(builder, scalar, width.literal_value)

    return _VectorType(width.literal_value)(types.float32, width), emit_ir


@intrinsic
def get_address(typing_context: Any, array: Any) -> Any:
    """Return the address of the data of `array`, as a signed integer.

    `array.ctypes.data` is unsigned, so Numba would type its sum with an index as a float.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.intp(array), emit_ir


@intrinsic
def load_scalar(typing_context: Any, memory: Any, index: Any) -> Any:
    """Return the float32 at `memory[index]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base, offset = arguments
        return builder.load(_emit_pointer(context, builder, memory, base, offset, ir.FloatType()))

    return types.float32(memory, types.intp), emit_ir


@intrinsic
def store_scalar(typing_context: Any, memory: Any, index: Any, value: Any) -> Any:
    """Write `value` to `memory[index]`, as a float32."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base, offset, scalar = arguments
        builder.store(scalar, _emit_pointer(context, builder, memory, base, offset, ir.FloatType()))

    return types.void(memory, types.intp, types.float32), emit_ir


@intrinsic
def prefetch(typing_context: Any, memory: Any, index: Any) -> Any:
    """Start to load `memory[index]` into the second-level cache. Any address is safe."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base, offset = arguments
        pointer = _emit_pointer(context, builder, memory, base, offset, ir.FloatType())
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        is_write, locality, is_data = _INT32(0), _INT32(2), _INT32(1)
        builder.call(function, [pointer, is_write, locality, is_data])

    return types.void(memory, types.intp), emit_ir


@intrinsic
def load_vector(typing_context: Any, memory: Any, index: Any, width: Any) -> Any:
    """Return the vector `memory[index : index + width]`."""
    vector_type = _VectorType(width.literal_value)

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base, offset, _ = arguments
        pointer = _emit_pointer(context, builder, memory, base, offset, vector_type.llvm_type)
        return builder.load(pointer, align=FLOAT32_BYTES)

    return vector_type(memory, types.intp, width), emit_ir


@intrinsic
def masked_load(typing_context: Any, memory: Any, index: Any, width: Any, count: Any) -> Any:
    """Return a vector of `width` elements, of which at most `count` come from `memory[index:]`.

    The other elements are 0, and their memory is not accessed.
    """
    vector_type = _VectorType(width.literal_value)
    llvm_type = vector_type.llvm_type

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base, offset, _, element_count = arguments
        pointer = _emit_pointer(context, builder, memory, base, offset, llvm_type)
        result = cgutils.alloca_once(builder, llvm_type)

        def emit_unmasked() -> None:
            builder.store(builder.load(pointer, align=FLOAT32_BYTES), result)

        def emit_masked() -> None:
            alignment = _INT32(FLOAT32_BYTES)
            mask = _emit_prefix_mask(builder, element_count, vector_type.width)
            zeros = llvm_type(None)
            vector = _call_llvm_intrinsic(
                builder, "masked.load", llvm_type, llvm_type, pointer, alignment, mask, zeros
            )
            builder.store(vector, result)

        _emit_partial_access(builder, element_count, vector_type.width, emit_unmasked, emit_masked)
        return builder.load(result)

    return vector_type(memory, types.intp, width, types.intp), emit_ir


@intrinsic
def store_vector(typing_context: Any, memory: Any, index: Any, vector: Any) -> Any:
    """Write all elements of `vector` to `memory[index:]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base, offset, value = arguments
        pointer = _emit_pointer(context, builder, memory, base, offset, vector.llvm_type)
        builder.store(value, pointer, align=FLOAT32_BYTES)

    return types.void(memory, types.intp, vector), emit_ir


@intrinsic
def masked_store(typing_context: Any, memory: Any, index: Any, vector: Any, count: Any) -> Any:
    """Write at most the first `count` elements of `vector` to `memory[index:]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base, offset, value, element_count = arguments
        pointer = _emit_pointer(context, builder, memory, base, offset, vector.llvm_type)

        def emit_unmasked() -> None:
            builder.store(value, pointer, align=FLOAT32_BYTES)

        def emit_masked() -> None:
            alignment = _INT32(FLOAT32_BYTES)
            mask = _emit_prefix_mask(builder, element_count, vector.width)
            _call_llvm_intrinsic(
                builder, "masked.store", value.type, ir.VoidType(), value, pointer, alignment, mask
            )

        _emit_partial_access(builder, element_count, vector.width, emit_unmasked, emit_masked)

    return types.void(memory, types.intp, vector, types.intp), emit_ir


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Sum the elements of `vector`, by repeatedly adding its upper half to its lower half."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        while sums.type.count > 1:
            half = sums.type.count // 2
            lower = builder.shuffle_vector(sums, sums, _create_int_vector(range(half)))
            upper = builder.shuffle_vector(sums, sums, _create_int_vector(range(half, 2 * half)))
            sums = builder.fadd(lower, upper)
        return builder.extract_element(sums, _INT32(0))

    return types.float32(vector), emit_ir


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose `SIMD_WIDTH` vectors with log2(`SIMD_WIDTH`) rounds of interleaving."""
    half = SIMD_WIDTH // 2
    # In a shuffle, indices from `SIMD_WIDTH` on refer to the second operand.
    low_indices = [index // 2 + SIMD_WIDTH * (index % 2) for index in range(SIMD_WIDTH)]
    interleave_low = _create_int_vector(low_indices)
    interleave_high = _create_int_vector([half + index for index in low_indices])
    for _ in range(SIMD_WIDTH.bit_length() - 1):
        rows = [
            builder.shuffle_vector(top_row, bottom_row, indices)
            for top_row, bottom_row in zip(rows[:half], rows[half:], strict=True)
            for indices in (interleave_low, interleave_high)
        ]
    return rows


@intrinsic
def transpose_block(
    typing_context: Any,
    source: Any,
    source_start: Any,
    source_stride: Any,
    row_indices: Any,
    target: Any,
    target_start: Any,
    target_stride: Any,
) -> Any:
    """Gather a square block of `SIMD_WIDTH` rows, and write its transpose.

    Element `j` of row `i` is read from `source[source_start + source_stride * row_indices[i] + j]`
    and written to `target[target_start + target_stride * j + i]`. `row_indices` is the address of
    `SIMD_WIDTH` int64 values.
    """
    llvm_type = _VectorType(SIMD_WIDTH).llvm_type

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        read_base, read_start, read_stride, indices, write_base, write_start, write_stride = (
            arguments
        )
        index_type = read_start.type
        indices_pointer = builder.inttoptr(indices, index_type.as_pointer())
        rows = []
        for row in range(SIMD_WIDTH):
            row_index = builder.load(builder.gep(indices_pointer, [index_type(row)]))
            offset = builder.add(read_start, builder.mul(read_stride, row_index))
            pointer = _emit_pointer(context, builder, source, read_base, offset, llvm_type)
            rows.append(builder.load(pointer, align=FLOAT32_BYTES))
        for column, vector in enumerate(_emit_transpose(builder, rows)):
            offset = builder.add(write_start, builder.mul(write_stride, index_type(column)))
            pointer = _emit_pointer(context, builder, target, write_base, offset, llvm_type)
            builder.store(vector, pointer, align=FLOAT32_BYTES)

    intp = types.intp
    return types.void(source, intp, intp, row_indices, target, intp, intp), emit_ir
