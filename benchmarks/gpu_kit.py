"""Gathers the wheels that the GPU check needs on a machine that has only torch, Triton, transformers and pytest."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
MAX_BYTES = 20_000_000
# Each line is a package, followed by those of its dependencies that the machine's own packages do not bring.
PACKAGES = [
    *("diffusers", "importlib-metadata", "lazy-importer", "zipp", "pillow"),
    *("requests", "certifi", "charset-normalizer", "idna", "urllib3"),
    *("accelerate", "psutil"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),
    *("ftfy", "wcwidth"),
    "platformdirs",
    "protobuf",
]


class KitError(Exception):
    pass


def gather(folder, python_version, architecture, packages=PACKAGES, max_bytes=MAX_BYTES):
    """Replaces the wheels in `folder` and returns their size in bytes. A failure leaves the old ones in place."""
    # pip takes each tag literally, so every version of glibc from 2.17 to 2.28, which torch needs, is named.
    standards = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--constraint", CONSTRAINTS, "--implementation", "cp", "--python-version", python_version]
    command += [f"--platform={standard}_{architecture}" for standard in standards]
    with tempfile.TemporaryDirectory() as downloads:
        if subprocess.run([*command, "--dest", downloads, *packages]).returncode:
            raise KitError(f"pip could not download the wheels for Python {python_version} on {architecture} Linux")
        wheels = list(Path(downloads).iterdir())
        size = sum(wheel.stat().st_size for wheel in wheels)
        if size >= max_bytes:
            raise KitError(f"the wheels take {size:,} bytes, and the kit must stay under {max_bytes:,}")
        folder.mkdir(parents=True, exist_ok=True)
        for old_wheel in folder.glob("*.whl"):
            old_wheel.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    return size


def unpack(folder, destination):
    """Makes `destination` a folder to put on the module path. This needs no pip and changes no environment."""
    # These come with pytest. They are imported here because gathering a kit needs only pip.
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        raise KitError(f"there are no wheels in {folder}: run `make gpu-kit` on a machine with a network")
    supported = set(sys_tags())
    for wheel in wheels:
        *_, tags = parse_wheel_filename(wheel.name)
        if supported.isdisjoint(tags):
            raise KitError(
                f"{wheel.name} does not suit this Python, which takes {next(sys_tags())}: "
                "run `make gpu-kit` again with GPU_KIT_PYTHON and GPU_KIT_PLATFORM set for this machine"
            )
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(destination)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", required=True, help="of the machine with the GPU, such as 3.12")
    parser.add_argument("--platform", required=True, help="what `uname -m` prints there, such as x86_64")
    arguments = parser.parse_args()
    try:
        size = gather(arguments.folder, arguments.python_version, arguments.platform)
    except KitError as error:
        sys.exit(f"error: {error}")
    print(f"{arguments.folder} holds {len(PACKAGES)} wheels, {size / 1e6:.1f} MB in all")


if __name__ == "__main__":
    main()
