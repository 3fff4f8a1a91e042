"""Counting of function calls, regardless of the module through which each function was imported."""

import sys
from collections import Counter


def count_calls(monkeypatch, *functions):
    """Wrap `functions` in every imported camoquant module, and return a `Counter` of their calls by name."""
    call_counts = Counter()

    def wrap_function(function):
        def count_call(*args, **kwargs):
            call_counts[function.__name__] += 1
            return function(*args, **kwargs)

        return count_call

    for module in [module for name, module in sys.modules.items() if name.startswith("camoquant.")]:
        for function in functions:
            if vars(module).get(function.__name__) is function:
                monkeypatch.setattr(module, function.__name__, wrap_function(function))
    return call_counts
