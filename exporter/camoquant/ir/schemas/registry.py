"""The schemas in `operators`, by name and by kind."""

from camoquant._utils.discovery import find_instances
from camoquant.ir.schemas import operators
from camoquant.ir.schemas.op_schema import OpKind, OpSchema

_SCHEMAS = find_instances(operators, OpSchema)


def list_schemas(*kinds: OpKind) -> tuple[OpSchema, ...]:
    """Return the schemas of each of `kinds`."""
    return tuple(schema for kind in kinds for schema in _SCHEMAS if schema.kind == kind)


OP_SCHEMAS = {schema.name: schema for schema in list_schemas(*OpKind)}
if len(OP_SCHEMAS) != len(_SCHEMAS):
    raise ValueError(f"Two schemas have the same name: {sorted(schema.name for schema in _SCHEMAS)}.")

PER_TOKEN_QUANTIZER_SCHEMAS = list_schemas(OpKind.TOKEN_QUANTIZER)
QUANTIZER_SCHEMAS = list_schemas(OpKind.TOKEN_QUANTIZER, OpKind.BAND_QUANTIZER)
MATMUL_SCHEMAS = list_schemas(OpKind.MATMUL)
ACTIVATION_SCHEMAS = list_schemas(OpKind.ACTIVATION)
ATTENTION_SCHEMAS = list_schemas(OpKind.ATTENTION)
