"""A download of ONNX Runtime's C headers from a conda-forge package, pinned by hash. No wheel contains them."""

import io
import tarfile
import urllib.request
import zipfile

from camoquant._utils.files import compute_sha256, get_cache_directory, write_files

PACKAGE_NAME = "onnxruntime-cpp-1.24.2-hc421db2_0_cpu"
PACKAGE_URL = f"https://conda.anaconda.org/conda-forge/linux-64/{PACKAGE_NAME}.conda"
PACKAGE_SHA256 = "b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c"
HEADER_FILENAMES = ("onnxruntime_ep_c_api.h", "onnxruntime_c_api.h")


def fetch_onnxruntime_headers():
    """Return the include directory, downloading the headers unless they are cached."""
    directory = get_cache_directory() / PACKAGE_NAME
    if not all((directory / name).is_file() for name in HEADER_FILENAMES):
        with urllib.request.urlopen(PACKAGE_URL, timeout=120) as response:
            package_bytes = response.read()
        assert compute_sha256(package_bytes) == PACKAGE_SHA256
        archive_bytes = zipfile.ZipFile(io.BytesIO(package_bytes)).read(f"pkg-{PACKAGE_NAME}.tar.zst")
        directory.mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(archive_bytes), mode="r:zst") as package:
            members = {member.name.rpartition("/")[2]: member for member in package if member.isfile()}
            write_files({directory / name: package.extractfile(members[name]).read() for name in HEADER_FILENAMES})
    return directory
