"""A parametrization of the `deployment_artifacts` fixture that marks individual cases as slow."""

import pytest

ARTIFACT_NAMES = ("tiny", "axisq", "blocks", "auto")
"""The parameters of `deployment_artifacts` in tests/conftest.py. Every "blocks" case is slow."""


def parametrize_deployment_artifacts(argument_names=(), argument_values=((),), *, slow_cases):
    """Return a mark that runs a test on each combination of an artifact and a tuple of `argument_values`.

    Args:
        argument_names: The test's other parametrized arguments.
        argument_values: One tuple of values for `argument_names` per case.
        slow_cases: The combinations to mark as slow, each as (artifact_name, *values).
    """
    cases = [(artifact_name, *values) for artifact_name in ARTIFACT_NAMES for values in argument_values]
    parameters = [
        pytest.param(*case, marks=pytest.mark.slow if case[0] == "blocks" or case in slow_cases else ())
        for case in cases
    ]
    return pytest.mark.parametrize(
        ("deployment_artifacts", *argument_names), parameters, indirect=["deployment_artifacts"]
    )
