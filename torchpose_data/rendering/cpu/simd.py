"""The project's only intrinsics: what numba will not vectorise from a plain loop.

They emit generic LLVM vector instructions, which LLVM lowers to whatever the processor has. They
take raw addresses and check nothing: their callers in this directory keep every address in range.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # pixels a step: as float32, one cache line
# How to store three channels: as planes of bytes, of floats, or of aligned floats that bypass the
# cache; or as interleaved bytes, the last channel first.
BYTES, FLOATS, STREAMED, REVERSED_PIXELS = range(4)

F32, I8, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOAT_LANES, INT_LANES = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
Value = Any  # an llvmlite value


class VectorBuilder:
    """Arithmetic on vectors of LANES values."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def unpack(self, values: Value) -> list[Value]:
        return cgutils.unpack_tuple(self.builder, values)

    def get_pointer(self, rows: Value, row: int, value_type: Any) -> Value:
        """`rows` is an address and the bytes from one row, or plane, to the next."""
        start, step = self.unpack(rows)
        address = self.builder.add(start, self.builder.mul(step, I64(row)))
        return self.builder.inttoptr(address, value_type.as_pointer())

    def get_table_pointer(self, table: Value, row: int, value_type: Any) -> Value:
        address = self.builder.add(table, I64(4 * LANES * row))
        return self.builder.inttoptr(address, value_type.as_pointer())

    def broadcast(self, scalar: Value) -> Value:
        vector = ir.VectorType(scalar.type, LANES)(ir.Undefined)
        first = self.builder.insert_element(vector, scalar, I32(0))
        return self.builder.shuffle_vector(first, vector, INT_LANES(0))

    def minimum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def clamp(self, value: Value, highest: Value) -> Value:
        """From 0 to `highest`, even for a NaN."""
        return self.minimum(self.maximum(value, FLOAT_LANES(0.0)), highest)

    def call(self, name: str, *operands: Value) -> Value:
        """One of LLVM's functions of floats, such as "floor"."""
        function = ir.FunctionType(FLOAT_LANES, [FLOAT_LANES] * len(operands))
        name = f"llvm.{name}.v{LANES}f32"
        declared = cgutils.get_or_insert_function(self.builder.module, function, name)
        return self.builder.call(declared, operands)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call("fmuladd", a, b, c)

    def blend(self, a: Value, b: Value, fraction: Value) -> Value:
        return self.multiply_add(self.builder.fsub(b, a), fraction, a)

    def gather(self, start: Value, offsets: list[Value]) -> list[Value]:
        """The 8 bytes at each offset, as a vector of the first four and one of the last four."""
        # Single loads, not gather instructions: as fast, and microcode slows those on many CPUs.
        builder, wide = self.builder, ir.DoubleType()  # x86 loads two doubles with no shuffle
        vectors = [ir.VectorType(wide, LANES // 2)(ir.Undefined)] * 2
        # In this order, splitting the halves moves nothing across 128 bits, which is slower.
        positions = [(lane // 2 % 2, lane // 4 * 2 + lane % 2) for lane in range(LANES)]
        for (v, at), offset in zip(positions, offsets, strict=True):
            address = builder.bitcast(builder.gep(start, [offset]), wide.as_pointer())
            vectors[v] = builder.insert_element(vectors[v], builder.load(address, align=1), I32(at))
        a, b = (builder.bitcast(vector, INT_LANES) for vector in vectors)
        orders = ([LANES * v + 2 * at + half for v, at in positions] for half in (0, 1))
        return [builder.shuffle_vector(a, b, INT_LANES(order)) for order in orders]

    def extract_byte(self, halves: list[Value], position: int) -> Value:
        """Byte `position` of each lane, as a float."""
        shifted = self.builder.lshr(halves[position // 4], INT_LANES(position % 4 * 8))
        return self.builder.sitofp(self.builder.and_(shifted, INT_LANES(255)), FLOAT_LANES)

    def normalize(self, values: list[Value], coverage: Value, normalization: Value) -> list[Value]:
        fill, *rest = map(self.broadcast, self.unpack(normalization))
        builder = self.builder
        return [
            builder.fmul(self.multiply_add(builder.fsub(value, fill), coverage, base), gain)
            for value, base, gain in zip(values, rest[:3], rest[3:], strict=True)
        ]

    def blend_row(self, row: Value, table: Value, skipped: int) -> list[Value]:
        """Each channel, blended between the left and the right taps of one row.

        Two pixels are 6 of the 8 bytes loaded; `skipped` of the other 2 come before them.
        """
        builder, offsets = self.builder, self.get_table_pointer(table, 0, I32)
        taps = [builder.load(builder.gep(offsets, [I32(lane)])) for lane in range(LANES)]
        start = builder.gep(row, [I64(-skipped)])
        loaded = self.gather(start, [builder.zext(tap, I64) for tap in taps])
        fraction, positions = self.load_row(table, 2), range(skipped, skipped + 3)
        return [
            self.blend(self.extract_byte(loaded, c), self.extract_byte(loaded, c + 3), fraction)
            for c in positions
        ]

    def load_row(self, table: Value, row: int) -> Value:
        return self.builder.load(self.get_table_pointer(table, row, FLOAT_LANES), align=4)

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(list(order)))

    def interleave(self, a: Value, b: Value, c: Value) -> Value:
        count = a.type.count
        order, both = [i % 3 * count + i // 3 for i in range(3 * count)], range(2 * count)
        return self.shuffle(self.shuffle(a, b, both), self.shuffle(c, c, both), order)

    def round_to_bytes(self, vector: Value) -> Value:
        integers = self.builder.fptosi(self.builder.fadd(vector, FLOAT_LANES(0.5)), INT_LANES)
        return self.builder.trunc(integers, ir.VectorType(I8, LANES))

    def store_nontemporal(self, vector: Value, aligned_pointer: Value) -> None:
        store = self.builder.store(vector, aligned_pointer, 4 * LANES)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def store(self, planes: list[Value], target: Value, store_mode: Value) -> None:
        builder, packed = self.builder, ir.VectorType(I8, LANES)
        with builder.if_then(builder.icmp_signed("==", store_mode, I64(BYTES))):
            for c, vector in enumerate(planes):
                builder.store(self.round_to_bytes(vector), self.get_pointer(target, c, packed), 1)
        with builder.if_then(builder.icmp_signed("==", store_mode, I64(REVERSED_PIXELS))):
            pixels = self.interleave(*map(self.round_to_bytes, planes[::-1]))
            builder.store(pixels, self.get_pointer(target, 2, pixels.type), 1)
        with builder.if_then(builder.icmp_signed("==", store_mode, I64(FLOATS))):
            for c, vector in enumerate(planes):
                builder.store(vector, self.get_pointer(target, c, FLOAT_LANES), 4)
        with builder.if_then(builder.icmp_signed("==", store_mode, I64(STREAMED))):
            for c, vector in enumerate(planes):
                self.store_nontemporal(vector, self.get_pointer(target, c, FLOAT_LANES))
            # Keeps LLVM from merging these stores with the plain ones, which would drop the hint.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def define_procedure(*argument_types: Any) -> Callable[[Callable[..., None]], Any]:
    """Make `emit(lanes, *arguments)` an intrinsic that kernels call with those arguments."""

    def decorate(emit: Callable[..., None]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: list[Value]) -> Value:
            emit(VectorBuilder(builder), *arguments)
            return context.get_dummy_value()

        # numba reads the parameter names of `emit`, and skips the first as its typing context.
        return intrinsic(wraps(emit)(lambda *_: (types.void(*argument_types), generate)))

    return decorate


TAP_ROWS = 5  # in the table that `locate_taps` writes
TAP_BYTES = TAP_ROWS * LANES * 4
INTERLEAVED = 32  # pixels that `interleave` moves
_INT = types.int64  # also an address
_PAIR = types.UniTuple(_INT, 2)
_SCALING = types.UniTuple(types.float32, 7)


@define_procedure(types.UniTuple(types.float64, 4), types.UniTuple(types.float32, 3), _PAIR, _INT)
def locate_taps(lanes: VectorBuilder, line: Value, edge: Value, steps: Value, table: Value) -> None:
    """Write the table of taps for LANES pixels along a line. Every tap lies in the source.

    line: x, y, and their steps a pixel. edge: the source's last x and y, and the sharpness.
    The table's rows: of the upper left tap, y x `steps[0]` + x x `steps[1]`, and y (uint32); the
    fractions of the right taps, of the lower taps, and of the image against the fill (float32).
    """
    builder = lanes.builder
    line = [lanes.broadcast(builder.fptrunc(value, F32)) for value in lanes.unpack(line)]
    *lasts, sharpness = map(lanes.broadcast, lanes.unpack(edge))
    half, one = FLOAT_LANES(0.5), FLOAT_LANES(1.0)
    lane_indices = FLOAT_LANES(list(map(float, range(LANES))))
    before, fractions, coverages = [], [], []
    for start, step, last in zip(line[:2], line[2:], lasts, strict=True):
        position = lanes.multiply_add(lane_indices, step, start)
        depth = builder.fadd(lanes.minimum(position, builder.fsub(last, position)), half)
        coverages.append(lanes.clamp(lanes.multiply_add(depth, sharpness, half), one))
        position = lanes.clamp(position, last)
        penultimate = lanes.clamp(builder.fsub(last, one), last)
        before.append(builder.fptosi(lanes.minimum(position, penultimate), INT_LANES))
        fractions.append(builder.fsub(position, builder.sitofp(before[-1], FLOAT_LANES)))
    y_term, x_term = (lanes.broadcast(builder.trunc(step, I32)) for step in lanes.unpack(steps))
    offset = builder.add(builder.mul(before[1], y_term), builder.mul(before[0], x_term))
    for row, values in enumerate((offset, before[1], *fractions, builder.fmul(*coverages))):
        builder.store(values, lanes.get_table_pointer(table, row, values.type), 4)


@define_procedure(_PAIR, _INT, _SCALING, _PAIR, _INT)
def sample(
    lanes: VectorBuilder, source: Value, table: Value, scaling: Value, target: Value, mode: Value
) -> None:
    """Blend LANES pixels, each from 2 x 2 pixels of three interleaved bytes, into three planes.

    source and target: an address, and the bytes a row or plane. table: what `locate_taps` wrote.
    scaling: the fill, three times fill - center, then three gains. mode: a store mode, as BYTES.
    """
    # The spare bytes are taken from between the two rows, so they lie in the source.
    above, below = (lanes.blend_row(lanes.get_pointer(source, i, I8), table, 2 * i) for i in (0, 1))
    y_term, coverage = lanes.load_row(table, 3), lanes.load_row(table, 4)
    values = [lanes.blend(a, b, y_term) for a, b in zip(above, below, strict=True)]
    lanes.store(lanes.normalize(values, coverage, scaling), target, mode)


@define_procedure(_INT, types.boolean, _INT, _INT)
def blend_horizontal(
    lanes: VectorBuilder, row: Value, is_first: Value, table: Value, address: Value
) -> None:
    """The first half of `sample`, for one row of the source: writes 3 x LANES floats."""
    start = lanes.builder.inttoptr(row, I8.as_pointer())
    with lanes.builder.if_else(is_first) as branches:
        for branch, skipped in zip(branches, (0, 2), strict=True):
            with branch:
                for c, vector in enumerate(lanes.blend_row(start, table, skipped)):
                    lanes.builder.store(vector, lanes.get_table_pointer(address, c, FLOAT_LANES), 4)


@define_procedure(_PAIR, types.UniTuple(types.float32, 2), _INT, _SCALING, _PAIR, _INT)
def blend_vertical(
    lanes: VectorBuilder,
    rows: Value,
    fractions: Value,
    table: Value,
    scaling: Value,
    target: Value,
    mode: Value,
) -> None:
    """The second half, between two results of `blend_horizontal`.

    fractions: of the lower row, and of the image against the fill, for this row of the output.
    """
    y_term, coverage = map(lanes.broadcast, lanes.unpack(fractions))
    above, below = ([lanes.load_row(row, c) for c in range(3)] for row in lanes.unpack(rows))
    values = [lanes.blend(a, b, y_term) for a, b in zip(above, below, strict=True)]
    coverage = lanes.builder.fmul(lanes.load_row(table, 4), coverage)
    lanes.store(lanes.normalize(values, coverage, scaling), target, mode)


@define_procedure(_INT, _SCALING, _PAIR, _INT)
def convert(lanes: VectorBuilder, start: Value, scaling: Value, target: Value, mode: Value) -> None:
    """What `sample` writes for LANES consecutive pixels at the address `start`, unblended."""
    pointer = lanes.builder.inttoptr(start, ir.VectorType(I8, 3 * LANES).as_pointer())
    pixels = lanes.builder.load(pointer, align=1)
    planes = [lanes.shuffle(pixels, pixels, range(c, 3 * LANES, 3)) for c in range(3)]
    values = [lanes.builder.uitofp(plane, FLOAT_LANES) for plane in planes]
    lanes.store(lanes.normalize(values, FLOAT_LANES(1.0), scaling), target, mode)


@define_procedure(_PAIR, types.UniTuple(types.float32, 6), _PAIR, _INT)
def normalize(lanes: VectorBuilder, planes: Value, rows: Value, target: Value, mode: Value) -> None:
    """Store LANES pixels of three float `planes`. rows: three means, then three gains."""
    builder, numbers = lanes.builder, list(map(lanes.broadcast, lanes.unpack(rows)))
    pixels = [builder.load(lanes.get_pointer(planes, c, FLOAT_LANES), align=4) for c in range(3)]
    values = map(builder.fmul, map(builder.fsub, pixels, numbers[:3]), numbers[3:])
    lanes.store(list(values), target, mode)


@define_procedure(_PAIR, types.UniTuple(types.float32, 5))
def adjust_hsv(lanes: VectorBuilder, planes: Value, parameters: Value) -> None:
    """`ADJUST_HSV` in place, for LANES pixels of B, G and R planes. Hue is in sixths of a turn."""
    builder = lanes.builder
    zero, one, two, three, four, six = (FLOAT_LANES(float(n)) for n in (0, 1, 2, 3, 4, 6))
    turn, saturation_gain, saturation_shift, *levels = map(
        lanes.broadcast, lanes.unpack(parameters)
    )
    pointers = [lanes.get_pointer(planes, c, FLOAT_LANES) for c in range(3)]
    blue, green, red = (builder.load(pointer, align=4) for pointer in pointers)
    value = lanes.maximum(lanes.maximum(blue, green), red)
    chroma = builder.fsub(value, lanes.minimum(lanes.minimum(blue, green), red))
    is_red, is_green = (builder.fcmp_ordered("==", value, plane) for plane in (red, green))

    def select_by_largest(for_red: Value, for_green: Value, for_blue: Value) -> Value:
        return builder.select(is_red, for_red, builder.select(is_green, for_green, for_blue))

    difference = select_by_largest(*map(builder.fsub, (green, blue, red), (blue, red, green)))
    sector = select_by_largest(*(lanes.multiply_add(turn, six, n) for n in (zero, two, four)))
    hue = builder.fadd(
        sector, builder.fdiv(difference, lanes.maximum(chroma, FLOAT_LANES(2.0**-99)))
    )
    turns = lanes.call("floor", builder.fmul(hue, FLOAT_LANES(1 / 6)))
    hue = lanes.multiply_add(turns, FLOAT_LANES(-6.0), hue)
    offset = builder.fmul(saturation_shift, lanes.minimum(chroma, one))
    saturation = builder.fdiv(chroma, lanes.maximum(value, one))
    saturation = lanes.clamp(lanes.multiply_add(saturation, saturation_gain, offset), one)
    value = lanes.clamp(lanes.multiply_add(value, *levels), FLOAT_LANES(255.0))
    drop = builder.fneg(builder.fmul(value, saturation))
    distances = [lanes.call("fabs", builder.fsub(hue, center)) for center in (four, two, three)]
    ramps = map(builder.fsub, (*distances[:2], two), (one, one, distances[2]))
    for pointer, ramp in zip(pointers, ramps, strict=True):
        builder.store(lanes.multiply_add(lanes.clamp(ramp, one), drop, value), pointer, 4)


@define_procedure(_SCALING, _PAIR, _INT)
def write_fill(lanes: VectorBuilder, scaling: Value, target: Value, mode: Value) -> None:
    """What `sample` writes for LANES pixels outside the image."""
    zero = FLOAT_LANES(0.0)
    lanes.store(lanes.normalize([zero] * 3, zero, scaling), target, mode)


@define_procedure(_PAIR, _INT)
def interleave(lanes: VectorBuilder, planes: Value, address: Value) -> None:
    """Copy INTERLEAVED pixels from three planes of bytes (an address and a step) to `address`."""
    plane = ir.VectorType(I8, INTERLEAVED)
    loaded = (lanes.builder.load(lanes.get_pointer(planes, i, plane), align=1) for i in range(3))
    pixels = lanes.interleave(*loaded)
    lanes.builder.store(pixels, lanes.builder.inttoptr(address, pixels.type.as_pointer()), 1)


@define_procedure(_INT, types.float32, _INT)
def stream_multiple(lanes: VectorBuilder, source: Value, factor: Value, target: Value) -> None:
    """Write LANES floats, times `factor`, to an aligned address with a non-temporal store."""
    values = lanes.builder.fmul(lanes.load_row(source, 0), lanes.broadcast(factor))
    lanes.store_nontemporal(values, lanes.get_table_pointer(target, 0, FLOAT_LANES))


@define_procedure(_INT)
def prefetch(lanes: VectorBuilder, address: Value) -> None:
    """Start to load a cache line. Harmless at any address."""
    builder = lanes.builder
    function = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    hint = cgutils.get_or_insert_function(builder.module, function, "llvm.prefetch.p0")
    builder.call(hint, [builder.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1)])


@define_procedure()
def finish_streaming(lanes: VectorBuilder) -> None:
    """Make streamed writes visible to other processors."""
    lanes.builder.fence("seq_cst")
