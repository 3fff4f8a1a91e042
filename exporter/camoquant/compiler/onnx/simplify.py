"""Simplification of the translated ONNX graph, using only rewrites that preserve its results."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from camoquant.compiler.onnx.patch_transposes import split_patch_transposes

# ONNX Script's full optimizer treats magnitudes up to 1e-8 as zero, which would remove a normalization's epsilon.
EXACT_REWRITE_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.collapse_slice_rule,
    rules.materialize_reshape_shape_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.reshape_reshape_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
)


def simplify_model(model: ir.Model) -> None:
    """Inline functions, fold constants, apply `EXACT_REWRITE_RULES` and deduplicate initializers in `model`."""
    common.InlinePass()(model)
    for _ in range(2):  # Constant folding and rewriting each expose new matches for the other.
        # Cast nodes are folded regardless of size, so that an FP16 model stores its constants in FP16.
        optimizer.fold_constants(
            model, onnx_shape_inference=True, should_fold=lambda node: True if node.op_type == "Cast" else None
        )
        rewriter.rewrite(model, EXACT_REWRITE_RULES)
    split_patch_transposes(model)
    ir.passes.Sequential(
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def strip_metadata(model: ir.Model) -> None:
    """Remove the exporter's metadata from `model`, because its stack traces contain local file paths."""
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
