"""Tests of TensorRT header resolution.

A loopback server replaces NVIDIA's repository. A directory replaces the package index, unless a test states otherwise.
"""

import importlib.util
import logging
import re
import socket
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from camoquant._utils.errors import ArtifactError, UnavailableError
from camoquant._utils.files import compute_sha256
from camoquant.backends.native import tensorrt_headers
from camoquant.backends.native.tensorrt_headers import resolve_tensorrt_headers

# SHA-256 of normalize_declarations() of each of NVIDIA's headers at NVIDIA_COMMIT.
NVIDIA_DECLARATION_SHA256 = {
    "NvInfer.h": "f4ad770886bbe9ed243f6f3876718d2690d563a2b8822f2f07223b01be4170b5",
    "NvInferImpl.h": "8d7e56e3534886a93437d41b1dfdbded1fe2379b2be05463fd2d4f534a5d3931",
    "NvInferLegacyDims.h": "bd7b1b007c873c78dd08ff4d184d5c4bd696dfcfda5e1a3869c864040c376ac8",
    "NvInferPluginBase.h": "fec1b02091565e7626e566a844076a7b3ee174d98c1f6106fd32c09cfc3cce13",
    "NvInferRuntime.h": "9c93bac9edbc5f29a278457dfa148503e8763140bd5f46234af1cd04cf8eebf3",
    "NvInferRuntimeBase.h": "c0562f3fb28bfc94c53ba3ecc8066f2b7ffc6d235d3687441a78ab62ce1e0d35",
    "NvInferRuntimeCommon.h": "46702dff2101b229bd39e09222721a51a7ef9ddbf7c4e01652487129cef21a15",
    "NvInferRuntimePlugin.h": "3fe4cc8b50e42a0552f54823504add4f929104e76b8276b96d4ab26cf2a89650",
    "NvInferVersion.h": "1df3627b694990e8ef648c66b926cad25e32203e77aac22ebcf18754f07a480d",
}


def normalize_declarations(text):
    """Return the tokens of `text` that the compiler sees, given that no header defines the two feature macros."""
    false_condition, true_condition = "ENABLE_FEATURE_DISABLE_RUNTIME_ALLOCATION", "!STRIP_TRT_RTX_INTERNAL_API"
    text = re.sub(
        rf"#if {false_condition}\n.*?(?:#else\n(.*?))?#endif +// {false_condition}", r"\1", text, flags=re.DOTALL
    )
    text = re.sub(rf"#(?:if|endif +//) {true_condition}", "", text)
    tokens = re.findall(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\])*"|\w+|\S)', text, re.DOTALL)
    return " ".join(filter(None, tokens))


def create_header_contents(version="10.14.1"):
    version_components = zip(("MAJOR", "MINOR", "PATCH"), version.split("."), strict=True)
    macros = "".join(
        f"#define TRT_{part} {value}\n#define NV_TENSORRT_{part} TRT_{part}\n" for part, value in version_components
    )
    return {"NvInferRuntime.h": b"class IRuntime;", "NvInferVersion.h": macros.encode()}


def write_headers(directory, version):
    directory.mkdir(parents=True)
    for name, content in create_header_contents(version).items():
        (directory / name).write_bytes(content)
    return directory


def read_headers(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(autouse=True)
def isolated_header_sources(tmp_path, monkeypatch):
    """No local headers, an empty cache, and a repository that refuses connections."""
    monkeypatch.delenv("TENSORRT_ROOT", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(tensorrt_headers, "SYSTEM_DIRECTORIES", (tmp_path / "system",))
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        monkeypatch.setattr(tensorrt_headers, "NVIDIA_URL", f"http://127.0.0.1:{reserved_socket.getsockname()[1]}")
        yield


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """A wheel of synthetic headers, pinned by hash, as the only package available to pip."""
    path = tmp_path / "index" / "header_copy-1.0-py3-none-any.whl"
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in create_header_contents().items():
            archive.writestr(tensorrt_headers.THIRD_PARTY_PREFIX + name, content)
        archive.writestr("header_copy-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: header-copy\nVersion: 1.0")
        archive.writestr("header_copy-1.0.dist-info/WHEEL", "Wheel-Version: 1.0")
    monkeypatch.setattr(
        tensorrt_headers,
        "NVIDIA_SHA256",
        {name: compute_sha256(content) for name, content in create_header_contents().items()},
    )
    monkeypatch.setattr(tensorrt_headers, "THIRD_PARTY_REQUIREMENT", "header-copy==1.0")
    monkeypatch.setattr(tensorrt_headers, "THIRD_PARTY_SHA256", compute_sha256(path.read_bytes()))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(path.parent))
    return path


@pytest.fixture
def repository(wheel, monkeypatch):
    server_state = SimpleNamespace(contents=create_header_contents(), requests=[], status=200, missing_byte_count=0)

    class RepositoryHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            server_state.requests.append(self.path)
            content = server_state.contents[self.path.lstrip("/")]
            self.send_response(server_state.status)
            self.send_header("Content-Length", str(len(content) + server_state.missing_byte_count))
            self.end_headers()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), RepositoryHandler) as server:
        monkeypatch.setattr(tensorrt_headers, "NVIDIA_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server_state
        server.shutdown()


def test_third_party_declarations_equal_the_nvidia_declarations():
    """This test downloads the pinned wheel from the configured package index."""
    resolved_headers = resolve_tensorrt_headers()
    header_texts = {name: content.decode() for name, content in read_headers(resolved_headers.directory).items()}
    assert (resolved_headers.origin, resolved_headers.version) == ("third-party", "10.14.1")
    assert not re.search(r"define\s+(ENABLE_FEATURE|STRIP_TRT)", "".join(header_texts.values()))
    actual = {name: compute_sha256(normalize_declarations(text).encode()) for name, text in header_texts.items()}
    assert actual == NVIDIA_DECLARATION_SHA256


@pytest.mark.parametrize("subdirectory", ["include", ""])
def test_tensorrt_root_precedes_system_headers(tmp_path, monkeypatch, repository, subdirectory):
    write_headers(tmp_path / "system", "10.8.0")
    directory = write_headers(tmp_path / "root" / subdirectory, "11.4.0")
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path / "root"))
    assert resolve_tensorrt_headers() == tensorrt_headers.TensorRtHeaders(directory, "local", "11.4.0")
    assert repository.requests == []


def test_tensorrt_root_without_headers_is_an_error(tmp_path, monkeypatch, repository):
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    with pytest.raises(UnavailableError, match=r"TensorRT's C\+\+ headers were not found.*TENSORRT_ROOT"):
        resolve_tensorrt_headers()


@pytest.mark.parametrize(("version", "expected_origin"), [("10.8.0", "local"), ("8.6.1", "nvidia")])
def test_system_headers_are_used_from_the_min_version(tmp_path, repository, version, expected_origin):
    write_headers(tmp_path / "system", version)
    assert resolve_tensorrt_headers().origin == expected_origin


def test_concurrent_calls_download_from_nvidia_once(repository, caplog, monkeypatch):
    # The CLI disables propagation for the package's logger, which would hide its records from caplog.
    monkeypatch.setattr(tensorrt_headers, "log", logging.getLogger(__name__))
    with caplog.at_level(logging.INFO), ThreadPoolExecutor(4) as pool:
        [resolved_headers] = set(pool.map(lambda _: resolve_tensorrt_headers(), range(4)))
    assert read_headers(resolved_headers.directory) == repository.contents
    assert len(repository.requests) == len(repository.contents)
    assert "TensorRT 10.14.1 headers from NVIDIA's repository" in caplog.text


def test_incomplete_cache_is_downloaded_again(repository):
    (resolve_tensorrt_headers().directory / "NvInferRuntime.h").unlink()
    assert read_headers(resolve_tensorrt_headers().directory) == repository.contents


def test_nvidia_hash_mismatch_does_not_fall_back(tmp_path, repository):
    repository.contents["NvInferVersion.h"] += b"\n"
    with pytest.raises(ArtifactError, match=r"NvInferVersion\.h has SHA-256 \w+, expected"):
        resolve_tensorrt_headers()
    assert list((tmp_path / "cache").rglob("*.h")) == []


@pytest.mark.parametrize(("field", "value"), [("status", 503), ("missing_byte_count", 1)])
def test_failed_transfer_falls_back_and_is_cached(repository, wheel, field, value):
    setattr(repository, field, value)
    resolved_headers = resolve_tensorrt_headers()
    assert (
        "third-party copy" in str(resolved_headers)
        and read_headers(resolved_headers.directory) == create_header_contents()
    )
    wheel.unlink()
    assert resolve_tensorrt_headers() == resolved_headers and len(repository.requests) == 1


def test_timeout_falls_back(wheel, monkeypatch):
    monkeypatch.setattr(tensorrt_headers, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(tensorrt_headers, "NVIDIA_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert resolve_tensorrt_headers().origin == "third-party"


def test_fallback_works_without_pip(tmp_path, wheel, monkeypatch, write_script):
    python_path = write_script(tmp_path / "python", f'[ "$2" != pip ] && exec "{sys.executable}" "$@"')
    monkeypatch.setattr(sys, "executable", str(python_path))
    monkeypatch.setitem(sys.modules, "pip", None)
    assert importlib.util.find_spec("pip") is None
    assert read_headers(resolve_tensorrt_headers().directory) == create_header_contents()


def test_third_party_hash_mismatch_is_an_error(wheel, monkeypatch):
    monkeypatch.setattr(tensorrt_headers, "THIRD_PARTY_SHA256", "0" * 64)
    with pytest.raises(ArtifactError, match=r"\.whl has SHA-256"):
        resolve_tensorrt_headers()


def test_error_names_every_unreachable_source(wheel):
    wheel.unlink()
    with pytest.raises(UnavailableError, match=r"repository is unreachable.*header-copy==1\.0 failed.*TENSORRT_ROOT"):
        resolve_tensorrt_headers()


def test_unwritable_cache_names_the_variable(wheel, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(wheel))
    with pytest.raises(UnavailableError, match="XDG_CACHE_HOME"):
        resolve_tensorrt_headers()
