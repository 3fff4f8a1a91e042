"""Direct construction of small compiled graphs with random constants, without capture or calibration."""

import operator
from dataclasses import asdict

import torch

from camoquant.data.signature import ModelSignature, TensorSpec
from camoquant.ir.graph import Graph
from camoquant.ir.ops.fused_op import FusedOp
from camoquant.ir.ops.packing import pack_weights
from camoquant.ir.ops.token_groups import TokenGroupQuantizer

aten = torch.ops.aten


class GraphBuilder:
    """Appends nodes to a graph whose input, `input_node`, has the shape [batch, *input_shape]."""

    def __init__(self, *input_shape):
        self.graph = Graph(ModelSignature((TensorSpec("image", input_shape),), (TensorSpec("prediction", ()),)))
        self.input_node = self.graph.fx_graph.placeholder("image")

    def add_call(self, target, *args, **kwargs):
        """Append a call of `target`. Tensors in `args` become constants."""
        args = [self.graph.add_constant("constant", value) if torch.is_tensor(value) else value for value in args]
        node = self.graph.fx_graph.call_function(target, tuple(args), kwargs)
        node.meta["layer"] = node.name
        return node

    def add_fused_op(self, op_type, *operands, **attributes):
        fused_op = FusedOp.from_op_type(op_type)
        return self.add_call(fused_op, *operands, **fused_op.apply_defaults(attributes))

    def add_reshape(self, source, *shape):
        return self.add_call(aten.reshape.default, source, list(shape))

    def add_permute(self, source, *permutation):
        return self.add_call(aten.permute.default, source, list(permutation))

    def add_depthwise(self, source, channel_count=64):
        return self.add_fused_op("Depthwise", source, torch.randn(10, channel_count) / 3, maps=channel_count)

    def add_quantizer(self, source, channel_count=64):
        """Append a 4-bit quantizer, and return the nodes of its codes and row scales."""
        attributes = asdict(TokenGroupQuantizer(channel_count, bits=4, group=32, max_multiplier=18))
        quantizer = self.add_fused_op("TokenGroupQuantize", source, **attributes)
        return [self.add_call(operator.getitem, quantizer, index) for index in range(2)]

    def add_gemm(self, quantizer_outputs, channel_count=64, residual=None):
        """Append a GEMM with 64 output channels, scaled so that a unit-variance input gives about unit variance."""
        constants = [
            pack_weights(torch.randint(16, (64, 1, channel_count), dtype=torch.uint8), 4),
            torch.randint(7, 10, (64,), dtype=torch.int32),
            (torch.rand(64) + 0.5) / (5 * channel_count**0.5),
            torch.randn(64),
        ]
        op_type, epilogue_operands = ("LowBitGemm", []) if residual is None else ("LowBitGemm_Add", [residual])
        operands = [*quantizer_outputs, *constants, *epilogue_operands]
        return self.add_fused_op(op_type, *operands, channels=channel_count, spacing=1)

    def add_linear(self, source, channel_count=64, residual=None):
        """Append a quantizer and a GEMM."""
        return self.add_gemm(self.add_quantizer(source, channel_count), channel_count, residual)

    def finish_graph(self, output_node):
        """Set the output of the graph, and return the graph."""
        self.graph.fx_graph.output(output_node)
        return self.graph
