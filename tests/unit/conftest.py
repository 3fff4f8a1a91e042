"""The unit tier's Hypothesis profile and compiler guard.

The tier needs no compiler: loading a native library fails the test, even if the library is cached.
"""

import pytest
from hypothesis import HealthCheck, settings

from camoquant.backends.native.cmake_project import CMakeProject

# The deadline and the too_slow health check measure wall time, so both would fail at random on shared cores.
settings.register_profile(
    "unit",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("unit")


@pytest.fixture(autouse=True)
def native_library_guard(monkeypatch):
    def reject_build(project, *_):
        pytest.fail(f"A unit test requested {project.description}. Move it to tests/integration.")

    monkeypatch.setattr(CMakeProject, "build_cached_library", reject_build)
