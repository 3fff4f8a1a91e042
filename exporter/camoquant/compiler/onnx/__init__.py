"""Export of a compiled graph to one ONNX file that every supported runtime accepts.

ONNX Script translates the functions decorated with `@define_function_body` from source; they never run as Python.
"""
