"""The kernel's inner loops, written as portable LLVM code because numba does not vectorise them.

They take raw addresses and check nothing: callers leave room for whole vectors.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from binfeed.data.images.kernel import ARGUMENTS, COUNT, LANES, PAIR_BYTES, START, WEIGHTS

WEIGHT_BITS = 22
LOW_BITS = 11
"""A weight is split here into two int16, which x86 multiplies and adds two at a time (pmaddwd)."""

_BYTE, _SHORT, _INT, _ADDRESS = map(ir.IntType, (8, 16, 32, 64))
_LINE = ir.VectorType(_BYTE, LANES)
_SUMS = ir.VectorType(_INT, LANES)
_SHORTS = ir.VectorType(_SHORT, 2 * LANES)
_COLOURS = (1, 3)
_COLOUR_BYTES = PAIR_BYTES // 3


def _intrinsic(choices: tuple[int, ...] = ()) -> Callable[[Callable[..., None]], Any]:
    """Make `emit(builder, *integers)`, which writes LLVM code, callable from compiled functions.

    With `choices`, the first integer is one of those. `emit` gets it as an int, and writes code for each.
    """

    def decorate(emit: Callable[..., None]) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            first, *others = cgutils.unpack_tuple(builder, arguments[0])
            if not choices:
                emit(builder, first, *others)
            for choice in choices:
                with builder.if_then(builder.icmp_signed("==", first, _ADDRESS(choice))):
                    emit(builder, choice, *others)

        return intrinsic(
            lambda _context, *given: (types.void(types.UniTuple(types.intp, len(given))), generate)
        )

    return decorate


def _at(builder: Any, address: Any, index: Any, step: Any) -> Any:
    index, step = (_ADDRESS(each) if isinstance(each, int) else each for each in (index, step))
    return builder.add(address, builder.mul(index, step))


def _load(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _ints(values: Iterable[int]) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_INT, len(values)), values)


def _pick(builder: Any, indices: Iterable[int], first: Any, second: Any = None) -> Any:
    return builder.shuffle_vector(first, second or first, _ints(indices))


def _join(builder: Any, first: Any, second: Any) -> Any:
    return _pick(builder, range(2 * first.type.count), first, second)


def _spread(builder: Any, kind: Any, address: Any) -> Any:
    return _pick(builder, [0] * LANES, _load(builder, ir.VectorType(kind, 1), address))


def _transposed_pairs(builder: Any, source: Any, stride: Any, quads: list[range]) -> list[tuple[Any, Any]]:
    """Read 16 bytes from each of LANES lines. For each four of them in `quads`, give two vectors of pairs.

    No shuffle crosses 128 bits, which is slow on x86.
    """
    # In the order 0, 2, 1, 3, a mask leaves the first pair and a shift the second.
    order = [quad[index] for quad in (quads * 4)[:4] for index in (0, 2, 1, 3)]
    rows = []
    for first in range(4):
        a, b, c, d = (_load(builder, _LINE, _at(builder, source, i, stride)) for i in range(first, LANES, 4))
        lines = _join(builder, _join(builder, a, b), _join(builder, c, d))
        ordered = _pick(builder, (line + index for line in range(0, 4 * LANES, 16) for index in order), lines)
        rows.append(builder.bitcast(ordered, _SUMS))
    # Interleaving row i with row i + 2 rotates the bits of (row, column) by one. Two rounds swap them.
    zips = [[i // 4 * 4 + half + i % 4 // 2 + i % 2 * LANES for i in range(LANES)] for half in (0, 2)]
    for _ in range(2):
        rows = [_pick(builder, indices, rows[i], rows[i + 2]) for i in range(2) for indices in zips]
    shorts = [builder.bitcast(row, _SHORTS) for row in rows[: len(quads)]]
    mask, shift = (ir.Constant(_SHORTS, [value] * 2 * LANES) for value in (255, 8))
    return [(builder.and_(row, mask), builder.lshr(row, shift)) for row in shorts]


@_intrinsic(choices=_COLOURS)
def pair_columns(builder: Any, colours: int, target: Any, source: Any, stride: Any) -> None:
    """Make two pairs of 4 columns of a picture's LANES rows."""
    quads = [range(colour, 4 * colours, colours) for colour in range(colours)]
    for colour, pairs in enumerate(_transposed_pairs(builder, source, stride, quads)):
        for index, pair in enumerate(pairs):
            _store(builder, pair, _at(builder, target, 3 * index + colour, _COLOUR_BYTES))


@_intrinsic(choices=_COLOURS)
def pair_rows(builder: Any, colours: int, target: Any, source: Any, stride: Any) -> None:
    """Make two pairs of 4 rows of a picture's LANES columns."""
    kind = ir.VectorType(_BYTE, colours * LANES)
    for index in range(2):
        rows = [_load(builder, kind, _at(builder, source, 2 * index + i, stride)) for i in (0, 1)]
        for colour in range(colours):
            lanes = range(colour, colours * LANES, colours)
            upper, lower = (builder.zext(_pick(builder, lanes, row), _SUMS) for row in rows)
            pair = builder.or_(upper, builder.shl(lower, _ints([16] * LANES)))
            _store(builder, pair, _at(builder, target, 3 * index + colour, _COLOUR_BYTES))


@_intrinsic()
def pair_square(builder: Any, target: Any, target_stride: Any, source: Any) -> None:
    """Make one colour of 8 pairs, `target_stride` apart, of LANES lines of 16 bytes each."""
    quads = [range(first, first + 4) for first in range(0, 16, 4)]
    pairs = [pair for both in _transposed_pairs(builder, source, _ADDRESS(16), quads) for pair in both]
    for index, pair in enumerate(pairs):
        _store(builder, pair, _at(builder, target, index, target_stride))


@_intrinsic(choices=_COLOURS)
def weighted_sum(
    builder: Any, colours: int, target: Any, target_stride: Any, ring: Any, stride: Any, last: Any, taps: Any
) -> None:
    """Resample one pixel of LANES lines, by the row of a table at `taps`.

    Pair i is at `ring` + (i & `last`) * `stride`. The colours' bytes are stored `target_stride` apart.
    """
    start, count = (
        builder.sext(_load(builder, _INT, _at(builder, taps, column, 4)), _ADDRESS)
        for column in (START, COUNT)
    )
    wide = ir.VectorType(_INT, 2 * LANES)

    def products(index: Any) -> Iterator[Any]:
        """Multiply each colour of one pair by the weights' high halves, and by the low."""
        pair = _at(builder, ring, builder.and_(builder.add(start, index), last), stride)
        both = _at(builder, taps, index, 8)
        halves = [_spread(builder, _INT, _at(builder, both, WEIGHTS + half, 4)) for half in (0, 1)]
        for colour in range(colours):
            pixels = builder.sext(_load(builder, _SHORTS, _at(builder, pair, colour, _COLOUR_BYTES)), wide)
            for weights in halves:
                product = builder.mul(pixels, builder.sext(builder.bitcast(weights, _SHORTS), wide))
                yield builder.add(*(_pick(builder, range(first, 2 * LANES, 2), product) for first in (0, 1)))

    totals = [cgutils.alloca_once_value(builder, first) for first in products(_ADDRESS(0))]
    with cgutils.for_range(builder, count, start=_ADDRESS(1)) as loop:
        for total, product in zip(totals, products(loop.index), strict=True):
            builder.store(builder.add(builder.load(total), product), total)
    black, white, rounding = (_ints([value] * LANES) for value in (0, 255, 1 << (WEIGHT_BITS - 1)))
    for colour in range(colours):
        high, low = (builder.load(totals[2 * colour + half]) for half in (0, 1))
        value = builder.add(builder.shl(high, _ints([LOW_BITS] * LANES)), builder.add(low, rounding))
        value = builder.ashr(value, _ints([WEIGHT_BITS] * LANES))
        value = builder.select(builder.icmp_signed("<", value, black), black, value)
        value = builder.select(builder.icmp_signed(">", value, white), white, value)
        _store(builder, builder.trunc(value, _LINE), _at(builder, target, colour, target_stride))


@_intrinsic()
def normalise(builder: Any, target: Any, source: Any, blocks: Any, formula: Any) -> None:
    """Store `blocks` x LANES float32 for the bytes at `source`, by one channel's `TensorFormat.formula`."""
    high, low, mean, std = (_spread(builder, ir.FloatType(), _at(builder, formula, i, 4)) for i in range(4))
    with cgutils.for_range(builder, blocks) as loop:
        pixels = builder.uitofp(_load(builder, _LINE, _at(builder, source, loop.index, LANES)), high.type)
        scaled = builder.fadd(builder.fmul(pixels, high), builder.fmul(pixels, low))
        _store(
            builder,
            builder.fdiv(builder.fsub(scaled, mean), std),
            _at(builder, target, loop.index, 4 * LANES),
        )


@_intrinsic(choices=(1, 2, 4))
def look_up(
    builder: Any, size: int, target: Any, stride: Any, source: Any, source_stride: Any, count: Any, table: Any
) -> None:
    """Store `count` values of `size` bytes, `stride` apart: table[byte] for the bytes at `source`."""
    with builder.if_else(builder.icmp_signed("==", stride, _ADDRESS(size))) as branches:
        for branch, step in zip(branches, (size, stride), strict=True):  # a known step unrolls better
            with branch, cgutils.for_range(builder, count) as loop:
                pixel = builder.zext(
                    _load(builder, _BYTE, _at(builder, source, loop.index, source_stride)), _ADDRESS
                )
                level = _load(builder, ir.IntType(8 * size), _at(builder, table, pixel, size))
                _store(builder, level, _at(builder, target, loop.index, step))


@_intrinsic()
def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. Any address is safe."""
    kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, into_level_2, as_data = _INT(0), _INT(2), _INT(1)
    builder.call(function, [builder.inttoptr(address, kind.args[0]), for_reading, into_level_2, as_data])


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_context: Any, address: Any) -> Any:
    """Turn an address into the pointer that `carray` takes."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _BYTE.as_pointer())

    return types.voidptr(types.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def arguments_at(_context: Any, address: Any) -> Any:
    """Read the kernel's array of integers as a tuple."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _load(builder, ir.ArrayType(_ADDRESS, ARGUMENTS), arguments[0])

    return types.UniTuple(types.intp, ARGUMENTS)(types.intp), generate
