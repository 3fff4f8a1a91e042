"""The declaration of each operator. Nothing here imports torch, because loading an ONNX file needs these checks.

After a change, run tools/generate_from_schemas.py, which writes the C++ tables and checks and the operator reference.
"""
