"""The storage layout constants and kernel limits. Schema expressions and the C++ sources can use each of them."""

from enum import IntEnum


class ScaleScope(IntEnum):
    """The set of values that share one float scale."""

    TOKEN = 0
    IMAGE = 1
    FIXED = 2


MAX_CODE = 127
"""The maximum magnitude of an int8 code."""
CODE_ALIGNMENT = 16
"""Each token's codes are padded to a multiple of the 16-byte copy size."""
WEIGHT_TILE_N = 16
"""Output channels in one tile of packed weights."""
WEIGHT_TILE_K = 64
"""Input channels in one tile of packed weights."""
QUANT_TABLE_ROWS = 5
"""A quantization parameter table has one row for each parameter of a static quantizer."""
FILTER_TABLE_ROWS = 10
"""A depthwise filter table has nine taps and the bias."""
MIN_GROUP_SIZE = 8
"""The minimum channel count of a quantization group: one vector."""
MAX_GROUP_SIZE = 256
"""The maximum channel count of a quantization group: one vector for each lane of a warp."""
BALANCED_GROUP_SIZE = 32
"""The channel count of a group of BalancedQuantize."""
MAX_DCT_SIZE = 16
"""The maximum height and width of a DCT tile."""
MAX_ROW_MAP_SOURCE_COUNT = 6
"""The number of source operands of ConcatRows."""
ROW_MAP_SOURCE_STRIDE = 2**27
"""An entry of a row map is a segment index plus this multiple of the source index."""

MAX_CHANNEL_COUNT = 2**19
"""The maximum size of the last axis of a tensor, and the maximum reduction length of a convolution."""
MAX_ROW_COUNT = 2**31 - 1 - 1024
"""The maximum token count of a tensor. It can be rounded up to a tile without overflowing int32."""
MAX_EXTENT = 2**15
"""The maximum stride, padding, dilation or window size. The kernels multiply two of them in int32."""
MAX_FILTER_EXTENT = 256
"""The maximum stride and dilated filter size of a depthwise convolution, whose window the CPU kernel stages."""

VECTOR_SIZE = 8
"""The FP16 channel count of one vectorized access of a CUDA kernel."""
MAX_WARP_CHANNEL_COUNT = 1280
"""The maximum channel count of a token that one warp holds in registers."""
QUANTIZE_THREAD_COUNT = 256
"""The thread count of a block of the CUDA quantization kernel."""
MAX_PATCH_ELEMENT_COUNT = 10240
"""The maximum element count of a patch, which one thread block holds in registers."""
MAX_DEPTHWISE_CHANNEL_COUNT = 6144
"""The maximum channel count of a depthwise convolution, of which one thread block holds four pixels."""
MAX_TOKEN_HEAD_SIZE = 128
"""The maximum head size of token attention, for which one warp holds the accumulators of 16 queries."""
CHANNEL_HEAD_SIZE = 16
"""The head size of channel attention: one tensor core tile."""
MAX_CLUSTER_ATTENTION_TOKEN_COUNT = 10240
"""The token count up to which channel attention takes one launch, with one thread block cluster per head."""
MAX_CLUSTER_SIZE = 8
"""The block count of a thread block cluster that every GPU from sm_90 on supports."""
MAX_VECTORS_PER_LANE = 5
"""The vectors of a token that one lane holds. With 5, channel counts such as 320 and 1,280 leave no lane idle."""
FAST_PATH_GROUP_LANES = 4
"""The lanes that hold one quantization group on the fast path."""
WARP_SIZE = 32
"""The lane count of a warp."""
MMA_M = 16
"""The row count of one tensor core tile."""
MAX_PATCH_GEMM_BLOCKS_PER_SM = 4
"""The grid size up to which a patch quantizer and its GEMM take one launch. A larger one needs taller tiles."""
MAX_OUTPUT_GEMM_EXPANSION = 2
"""The output channels per input channel of a GEMM in a patch GEMM's launch, whose cluster has at least 2 blocks."""
DEPTHWISE_TILE_SIZE = 6
"""The width and the maximum height of the pixel tile of a GEMM that is fused with a depthwise convolution."""
MAX_GEMM_DEPTHWISE_CHANNEL_COUNT = 2048
"""The output channel count up to which a GEMM and a depthwise convolution take one launch: 8 blocks of 8 warps."""
SATURATING_WARPS_PER_SM = 16
"""The warp count from which the time of such a launch depends on its instruction count, not on its latency."""
MAX_TILE_PADDING_PERCENT = 25
"""The pixels outside the feature map that the tiles of a launch above that warp count may add."""
