"""Queries on quantizer nodes that several fusion passes share."""

from torch import fx

from camoquant.compiler.epilogue_matching import HAS_FLOAT32_RESULT_KEY
from camoquant.compiler.kernel_limits import FAST_PATH_CHANNEL_COUNTS
from camoquant.compiler.rewriter import get_fused_attributes, get_ops, skip_reshapes
from camoquant.ir.operands import get_input
from camoquant.ir.schemas.constants import BALANCED_GROUP_SIZE, ScaleScope
from camoquant.ir.schemas.fused_schema import FusedSchema
from camoquant.ir.schemas.operators.channels import CHANNEL_QUANTIZER
from camoquant.ir.schemas.operators.float_ops import NORM
from camoquant.ir.schemas.operators.row_maps import GATHER_ROWS


def get_matmul_users(quantizer: fx.Node) -> list[fx.Node]:
    """Return the matmul nodes that read the codes or row scales of `quantizer`."""
    return list(dict.fromkeys(matmul for getitem_node in quantizer.users for matmul in getitem_node.users))


def is_token_local(quantizer: fx.Node) -> bool:
    """Return whether `quantizer` can quantize each token independently of the other tokens."""
    return FusedSchema(get_ops(quantizer)).get_scale_scope(quantizer.kwargs) != ScaleScope.IMAGE


def has_fast_path_groups(node: fx.Node) -> bool:
    """Return whether the quantizer of `node` has complete dynamic groups of 32 channels."""
    attributes = FusedSchema(get_ops(node)).resolve_attributes(node.kwargs)
    return (
        attributes["group"] == BALANCED_GROUP_SIZE
        and attributes["channels"] % BALANCED_GROUP_SIZE == 0
        and attributes["scope"] != ScaleScope.FIXED
    )


def has_order_statistics(node: fx.Node) -> bool:
    """Return whether the quantizer of `node` uses DCRP or a percentile."""
    return bool(node.kwargs.get("radius_rank") or node.kwargs.get("zero_rank"))


def is_on_fast_path(node: fx.Node, channel_count: int) -> bool:
    """Return whether a CUDA kernel can quantize the input of `node` on its fast path, `channel_count` per warp."""
    has_float32_input = skip_reshapes(get_input(node)).meta.get(HAS_FLOAT32_RESULT_KEY)
    is_eligible = CHANNEL_QUANTIZER in get_ops(node) or has_fast_path_groups(node)
    return is_eligible and channel_count in FAST_PATH_CHANNEL_COUNTS and not has_float32_input


def is_patch_quantizer(node: fx.Node) -> bool:
    """Return whether `node` normalizes tokens, and then quantizes several of them as one row."""
    ops = get_ops(node)
    return ops[:2] == (NORM, GATHER_ROWS) and ops[-1].is_quantizer and get_fused_attributes(node)["segments"] > 1
