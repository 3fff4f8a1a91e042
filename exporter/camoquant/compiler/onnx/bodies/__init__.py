"""The function body of each custom operator, in standard ONNX operators.

`functions` finds each body in these modules by the name of its schema. A body takes the operands, then the attributes.
"""
