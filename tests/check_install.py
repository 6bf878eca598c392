"""Install pinlane from a wheel and from a git URL, and use each outside the checkout.

Run by `make wheel`. The git install takes the last commit.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WITHOUT_TORCH = """
import importlib.metadata, importlib.util, numpy, pinlane
assert importlib.metadata.version("pinlane") == pinlane.__version__
assert importlib.util.find_spec("torch") is None
assert pinlane.is_pinned(pinlane.pin_memory({"a": numpy.ones(9)}))
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def check(source, folder):
    folder.mkdir()
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python, pinlane = folder / "env/bin/python", folder / "env/bin/pinlane"
    run(python, "-m", "pip", "install", source, cwd=folder)
    run(python, "-c", WITHOUT_TORCH, cwd=folder)
    run(pinlane, "doctor", cwd=folder)
    # Borrow this environment's torch instead of installing it twice more. A path added this way
    # comes last, and its own .pth files, which lead to the checkout, are not read.
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import pinlane; print(pinlane.__file__)", cwd=folder)
    assert json.loads(run(pinlane, "doctor", "--json", cwd=folder))
    assert json.loads(run(pinlane, "bench", "--json", cwd=folder))
    print(f"{folder.name}: works without torch; doctor and bench run with it")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
        (wheel,) = folder.glob("pinlane-*-py3-none-any.whl")
        with zipfile.ZipFile(wheel) as archive:
            shipped = {path for path in archive.namelist() if path.startswith("pinlane/")}
        tracked = set(run("git", "ls-files", "pinlane", cwd=ROOT / "src").split())
        assert "pinlane/py.typed" in shipped
        assert tracked <= shipped, tracked - shipped
        check(wheel, folder / "wheel")
        check(f"git+{ROOT.as_uri()}", folder / "git")


if __name__ == "__main__":
    main()
