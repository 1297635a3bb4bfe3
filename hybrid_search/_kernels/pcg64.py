"""`numpy.random.default_rng(seed)` inside a kernel, with its whole state in six 64-bit words.

A compiled env therefore draws exactly the numbers that a Gymnasium env draws from `self.np_random`,
and a checkpoint can store the generator. The algorithms are PCG64 (O'Neill, 2014) and NumPy's
`SeedSequence`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types, uint32, uint64
from numba.core import cgutils

from hybrid_search._kernels.constants import INT64_BYTES
from hybrid_search._kernels.jit import intrinsic

RNG_WORD_COUNT = 6
RNG_TYPE = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")

# The indices of the words. A 32-bit draw uses half of a 64-bit output and buffers the other half.
_STATE_LOW = 0
_STATE_HIGH = 1
_INCREMENT_LOW = 2
_INCREMENT_HIGH = 3
_HAS_BUFFERED_BITS = 4
_BUFFERED_BITS = 5

# The halves of PCG64's 128-bit multiplier.
_MULTIPLIER_HIGH = np.uint64(0x2360ED051FC65DA4)
_MULTIPLIER_LOW = np.uint64(0x4385DF649FCCF645)

# The constants of `SeedSequence`, under NumPy's names.
_POOL_SIZE = 4
_INIT_A = 0x43B0D7E5
_MULT_A = 0x931E8875
_INIT_B = 0x8B51F9DD
_MULT_B = 0x58F38DED
_MIX_MULT_L = 0xCA01F9DD
_MIX_MULT_R = 0x4973F715
_XSHIFT = 16

# Unlike `jit.inline_function`, this keeps reference counting, which `carray` needs.
_inline_with_nrt: Any = njit(forceinline=True, no_cpython_wrapper=True)  # type: ignore[call-overload]


@intrinsic
def to_pointer(typing_context: Any, address: Any) -> Any:
    """Convert an integer address to the `void*` that `numba.carray` takes."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.intp), emit_ir


@intrinsic
def _multiply_high(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the upper 64 bits of the product of two uint64 values."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int128 = ir.IntType(128)
        left_factor, right_factor = arguments
        product = builder.mul(builder.zext(left_factor, int128), builder.zext(right_factor, int128))
        return builder.trunc(builder.lshr(product, int128(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), emit_ir


@_inline_with_nrt
def _add_increment(words: np.ndarray) -> None:
    """Add the 128-bit increment to the 128-bit state."""
    words[_STATE_LOW] += words[_INCREMENT_LOW]
    carry = uint64(words[_STATE_LOW] < words[_INCREMENT_LOW])
    words[_STATE_HIGH] += words[_INCREMENT_HIGH] + carry


def _draw_uint64(address: int) -> int:
    """Advance the state, and return its XSL-RR output."""
    words = carray(to_pointer(address), RNG_WORD_COUNT, np.uint64)
    words[_STATE_HIGH] = (
        _multiply_high(words[_STATE_LOW], _MULTIPLIER_LOW)
        + words[_STATE_LOW] * _MULTIPLIER_HIGH
        + words[_STATE_HIGH] * _MULTIPLIER_LOW
    )
    words[_STATE_LOW] *= _MULTIPLIER_LOW
    _add_increment(words)
    xored = words[_STATE_LOW] ^ words[_STATE_HIGH]
    rotation = words[_STATE_HIGH] >> uint64(58)
    return (xored >> rotation) | (xored << ((uint64(64) - rotation) & uint64(63)))


_draw_uint64_inline = _inline_with_nrt(_draw_uint64)


def _draw_uint32(address: int) -> int:
    """Return the lower half of a new 64-bit output, and at the next call its upper half."""
    words = carray(to_pointer(address), RNG_WORD_COUNT, np.uint64)
    if words[_HAS_BUFFERED_BITS]:
        words[_HAS_BUFFERED_BITS] = 0
        return uint32(words[_BUFFERED_BITS])
    bits = _draw_uint64_inline(address)
    words[_HAS_BUFFERED_BITS] = 1
    words[_BUFFERED_BITS] = bits >> uint64(32)
    return uint32(bits)


def _draw_double(address: int) -> float:
    """Return a uniform sample from [0, 1), made of the upper 53 bits of one output."""
    return (_draw_uint64_inline(address) >> uint64(11)) * 2.0**-53


@_inline_with_nrt
def _hash_word(value: Any, hash_constant: Any, multiplier: int) -> tuple[Any, Any]:
    """Return `SeedSequence`'s hash of a 32-bit `value`, and the next `hash_constant`."""
    next_constant = uint32(hash_constant * uint32(multiplier))
    product = uint32((uint32(value) ^ hash_constant) * next_constant)
    return uint32(product ^ (product >> uint32(_XSHIFT))), next_constant


@_inline_with_nrt
def seed_rng(address: int, seed: int) -> None:
    """Initialize a generator as `numpy.random.default_rng(seed)` does.

    Args:
        address: The address of the generator's `RNG_WORD_COUNT` words.
        seed: An integer from 0 to 2⁶³ − 1.
    """
    words = carray(to_pointer(address), RNG_WORD_COUNT, np.uint64)

    # Mix the seed into the entropy pool, which temporarily occupies the last two words.
    pool = carray(to_pointer(address + INT64_BYTES * _HAS_BUFFERED_BITS), _POOL_SIZE, np.uint32)
    hash_constant = uint32(_INIT_A)
    for index in range(_POOL_SIZE):
        entropy = seed >> (32 * index) if index < 2 else 0
        pool[index], hash_constant = _hash_word(entropy, hash_constant, _MULT_A)
    for source in range(_POOL_SIZE):
        for target in range(_POOL_SIZE):
            if source != target:
                hashed, hash_constant = _hash_word(pool[source], hash_constant, _MULT_A)
                mixed = uint32(uint32(_MIX_MULT_L) * pool[target] - uint32(_MIX_MULT_R) * hashed)
                pool[target] = mixed ^ (mixed >> uint32(_XSHIFT))

    # Generate the initial state and the stream selector. NumPy generates the high half of each
    # first, so `index ^ 1` swaps the halves.
    hash_constant = uint32(_INIT_B)
    for index in range(4):
        pool_index = 2 * index % _POOL_SIZE
        low_bits, hash_constant = _hash_word(pool[pool_index], hash_constant, _MULT_B)
        high_bits, hash_constant = _hash_word(pool[pool_index + 1], hash_constant, _MULT_B)
        words[index ^ 1] = uint64(low_bits) | (uint64(high_bits) << uint64(32))

    # The increment is `2 * selector + 1`.
    carry = words[_INCREMENT_LOW] >> uint64(63)
    words[_INCREMENT_HIGH] = (words[_INCREMENT_HIGH] << uint64(1)) | carry
    words[_INCREMENT_LOW] = (words[_INCREMENT_LOW] << uint64(1)) | uint64(1)
    words[_HAS_BUFFERED_BITS] = 0
    words[_BUFFERED_BITS] = 0
    _add_increment(words)
    _draw_uint64_inline(address)


def _emit_c_function_address(
    context: Any, builder: Any, function: Callable, result_type: Any
) -> Any:
    """Emit the address of a C wrapper of `function`, which is how Numba calls a bit generator."""
    int64 = ir.IntType(64)
    wrapper_type = ir.FunctionType(context.get_value_type(result_type), [int64])
    wrapper_name = f"pcg64{function.__name__}"
    wrapper = cgutils.get_or_insert_function(builder.module, wrapper_type, wrapper_name)
    if wrapper.is_declaration:
        wrapper.linkage = "internal"
        wrapper_builder = ir.IRBuilder(wrapper.append_basic_block())
        signature = result_type(types.intp)
        compilation = context.compile_subroutine(wrapper_builder, function, signature)
        _, result = context.call_internal_no_propagate(
            wrapper_builder, compilation.fndesc, signature, wrapper.args
        )
        wrapper_builder.ret(result)
    return builder.ptrtoint(wrapper, int64)


@intrinsic
def get_rng(typing_context: Any, address: Any) -> Any:
    """Return a `numpy.random.Generator` whose state is the words at `address`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def emit_address(function: Callable, result_type: Any) -> Any:
            return _emit_c_function_address(context, builder, function, result_type)

        bit_generator_type = types.NumPyRandomBitGeneratorType("bit_generator")
        bit_generator = cgutils.create_struct_proxy(bit_generator_type)(context, builder)
        bit_generator.state = arguments[0]
        bit_generator.fnptr_next_uint64 = emit_address(_draw_uint64, types.uint64)
        bit_generator.fnptr_next_uint32 = emit_address(_draw_uint32, types.uint32)
        bit_generator.fnptr_next_double = emit_address(_draw_double, types.float64)
        rng = cgutils.create_struct_proxy(RNG_TYPE)(context, builder)
        rng.bit_generator = bit_generator._getvalue()
        return rng._getvalue()

    return RNG_TYPE(types.intp), emit_ir
