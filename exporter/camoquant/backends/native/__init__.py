"""Compilation and caching of the native libraries in plugins/."""
