"""Fixtures of the integration tests."""

import pytest

from camoquant._utils import gpu
from camoquant.backends.native import plugin_library


@pytest.fixture(scope="module", autouse=True)
def compile_only_sm_80():
    """Without a GPU, compile the GPU library for sm_80 in place of every architecture, because each takes minutes."""
    match_architecture = plugin_library.match_architecture
    with pytest.MonkeyPatch.context() as monkeypatch:
        if gpu.get_compute_capability() is None:
            # The original still rejects an unsupported architecture.
            monkeypatch.setattr(
                plugin_library, "match_architecture", lambda capability: match_architecture(capability) and 80
            )
        yield
