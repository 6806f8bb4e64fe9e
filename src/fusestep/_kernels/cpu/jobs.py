"""What Python hands to the kernels: variants, fixed at compile time, and jobs, read at run time."""

from typing import NamedTuple

import torch

from ..contract import UpdateDtypes
from ..tensors.layout import Strides


class LossVariant(NamedTuple):
    logits: torch.dtype
    target: torch.dtype  # int64 for labels
    lanes: int  # several registers' worth, which hides the latency of exp
    width: int  # the classes of one row that a vector holds; the other lanes hold other rows
    strided: bool  # no two lanes are adjacent in memory
    soft_target: bool  # q can be nonzero away from a label
    class_weight: bool  # and is weighted there
    scaled: bool
    softcap: bool
    floor: bool
    stats: bool  # forward
    log_prob: bool  # forward writes L; backward starts from it
    streaming: bool  # the output is aligned, and too large to stay in cache
    extra_intercept: bool = False  # backward has these parts of an `ExtraGradient`
    extra_slope: bool = False
    temperature: bool = False  # each row has its own

    @property
    def dense(self) -> bool:
        return self.target is not torch.int64

    @property
    def group_rows(self) -> int:
        return self.lanes // self.width


class LossAddresses(NamedTuple):
    """Those of the `Operands`, with 0 for a tensor that is absent."""

    logits: int
    target: int
    class_weight: int
    row_weight: int
    temperature: int
    out: int  # the gradient, or L
    saved: int
    loss: int  # forward: its result; backward: the upstream gradient
    divisor: int
    entropy: int
    argmax: int
    normalizer: int
    extra_intercept: int
    extra_slope: int


class LossSettings(NamedTuple):
    """All that follows from the shapes and the options."""

    middle: int
    inner: int
    classes: int
    rows: int
    logits: Strides
    target: Strides
    out: Strides
    groups: int
    groups_per_line: int  # a line is the rows along the inner axis
    groups_per_block: int
    blocks: int
    loss_per_row: int
    ignores: int
    ignore_index: int
    first_class: int
    total_classes: int
    unit_mass: int
    target_scale: float
    target_shift: float
    logit_scale: float
    softcap: float
    z_loss: float
    floor: float


class LossJob(NamedTuple):
    at: LossAddresses
    settings: LossSettings


# The words of a loss kernel's results. Forward's end with two totals for each block.
BAD_LABEL, BLOCKS_DONE, BLOCK_TOTALS = range(3)


class DivergenceVariant(NamedTuple):
    rows: LossVariant  # whose dense target is the teacher
    teacher_scaled: bool
    teacher_softcap: bool
    kind: str


class DivergenceTerms(NamedTuple):
    teacher_scale: float
    teacher_softcap: float
    sharpness: float  # 1 / temperature
    lesser_share: float  # These four are a `Mixture`.
    log_lesser_share: float
    odds: float
    crossover: float
    orientation: float  # 1 if the lesser share is the student's, or else -1
    curvature: float
    gradient_scale: float


class DivergenceJob(NamedTuple):
    at: LossAddresses
    settings: LossSettings
    terms: DivergenceTerms


class Partition(NamedTuple):
    """Tensors are cut into pieces, and a block is a run of pieces."""

    table: int
    starts: int
    tensors: int
    pieces: int
    pieces_per_block: int
    blocks: int


PIECE = 1 << 15


# A piece keeps each of its `Sums` in this many lanes, which fill a cache line.
SUM_LANES = 8


class TrackingJob(NamedTuple):
    ema_decay: float
    sums: int  # the address of float64 (pieces, `Sums`, SUM_LANES), if the variant measures


class UpdateVariant(NamedTuple):
    dtypes: UpdateDtypes
    stochastic: bool = False
    measures: bool = False
    follow_rounded: bool = False  # These three are Adam's.
    write_weight: bool = True
    write_delta: bool = False


class HoldJob(NamedTuple):
    partition: Partition
    tracking: TrackingJob


class AdamJob(NamedTuple):
    partition: Partition
    tracking: TrackingJob
    rates: int  # the address of float64s
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    l2: float
    grad_factor: float
    step: float  # for tensors with no count of their own
    bias_correction: int
    raw_eps: int
    decay_after: int
    seed: int


class MomentumJob(NamedTuple):
    partition: Partition
    tracking: TrackingJob
    momentum: float
    grad_factor: float
    nesterov: int
    seed: int


class DescentJob(NamedTuple):
    partition: Partition
    tracking: TrackingJob
    lr: float
    decay: float  # times the rate
    cautious: int
    seed: int


class Matrix(NamedTuple):
    """One of a stack of float32 matrices. The steps are in bytes."""

    address: int
    matrix_step: int
    row_step: int
    column_step: int


class GemmJob(NamedTuple):
    """out = alpha * a @ b + beta * out. A block of work is one tile of one matrix of `out`."""

    out: Matrix
    a: Matrix
    b: Matrix
    rows: int
    columns: int
    depth: int
    alpha: float
    beta: float
    tile_rows: int
    tile_columns: int
    tiles_across: int
    tiles: int  # of each matrix
    blocks: int
    threads: int
    scratch: int  # the address of GEMM_SCRATCH bytes for each of them


# The sums of a patch of `out` fill 24 of AVX-512's 32 registers.
PATCH_ROWS, PATCH_COLUMNS = 6, 64
# A slab of `b`, this deep and at most this wide, leaves room in a core's 1 MiB of L2 cache.
SLAB_DEPTH, SLAB_COLUMNS = 256, 640
# A band of `a` has this many rows. That is an odd number of cache lines, so it uses every set.
BAND_ROWS = 48
SLAB_BYTES = 4 * SLAB_DEPTH * SLAB_COLUMNS
GEMM_SCRATCH = SLAB_BYTES + 4 * SLAB_DEPTH * BAND_ROWS


class PeakJob(NamedTuple):
    products: int
    blocks: int
