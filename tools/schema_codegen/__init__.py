"""The generators behind tools/generate_from_schemas.py."""
