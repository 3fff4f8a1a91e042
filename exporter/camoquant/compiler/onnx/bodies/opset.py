"""The opset of the helper functions that function bodies are composed of.

The helpers are inlined, so no exported file contains this opset.
"""

from onnxscript import INT64, script, values
from onnxscript import opset20 as op

from camoquant.ir.schemas.constants import CODE_ALIGNMENT
from camoquant.serialization.onnx_file import DOMAIN, DOMAIN_VERSION

INLINED_OPSET = values.Opset(f"{DOMAIN}.inlined", DOMAIN_VERSION)
ONNX_OPSET_VERSION = op.version
define_function_body = script(INLINED_OPSET, default_opset=op)


@define_function_body
def pad_channel_count(channel_count: INT64) -> INT64:
    """Return `channel_count` rounded up to a multiple of `CODE_ALIGNMENT`, with shape [1]."""
    return op.Reshape((channel_count + CODE_ALIGNMENT - 1) / CODE_ALIGNMENT * CODE_ALIGNMENT, [1])
