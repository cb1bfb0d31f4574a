"""Run llama.cpp's own server tests directly, and then those that passed through `milepost run`.

    python -m benchmarks.engine_tests SOURCE [--cases N] [-k EXPRESSION] [--work FOLDER]

SOURCE is the source of the llama-server that `make engines` built. Milepost is installed from a wheel, outside the
checkout. The tests need `requests` and `filelock`, and get the tiny models under the names that they ask for.
The status is 1 if a test fails only through Milepost, twice, and is not one of the exceptions that docs/run.md lists.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from benchmarks.report import print_json
from rig.make_models import adapter_path, model_path
from rig.tools import ROOT, llama_server

TESTS = Path("tools/server/tests")
PAGE = ROOT / "docs" / "run.md"
# These need models of kinds that the rig cannot make.
OTHER_MODELS = ("compat_oai_speech", "compat_oai_transcription", "realtime", "spec_methods", "systemone", "vision_api")
# The tests that have the engine call, or bind, something other than loopback, or start a container.
BEYOND_LOOPBACK = (
    r"test_mcp_proxy$|non_public_targets|multiple_addresses|runtime"
    r"|test_router_\w*(download|delete|sidecars|remote_preset)"
)
# A kind of model, and the file that stands in for it, by the repository of the tests' own.
REPOSITORIES = {
    "ggml-org-dev/test-model-stories260K": ("attention", "model-F32.gguf"),
    "ggml-org-dev/test-model-stories260K-infill": ("attention", "model-F32.gguf"),
    "ggml-org-dev/stories15M_MOE": ("attention", "stories15M_MOE-F16.gguf"),
    "ggml-org-dev/bert-bge-small-GGUF": ("attention", "ggml-model-f16.gguf"),
    "ggml-org-dev/tinygemma3-GGUF": ("window", "model-Q8_0.gguf"),
}
COMMIT = "0" * 40


def install_wheel(work: Path) -> Path:
    """Build Milepost, install it in a virtual environment of its own, and return its program."""
    programs = work / "venv" / "bin"
    environ = {**os.environ, "PYTHONPATH": ""}
    shutil.rmtree(work / "dist", ignore_errors=True)
    steps: list[list[str | Path]] = [[sys.executable, "-m", "build", "--wheel", "--outdir", work / "dist", ROOT]]
    if programs.exists():
        steps.append([programs / "pip", "uninstall", "--yes", "milepost"])
    else:
        steps.append([sys.executable, "-m", "venv", programs.parent])
    for step in steps:
        subprocess.run(step, cwd=work, env=environ, check=True, stdout=subprocess.DEVNULL)
    (wheel,) = (work / "dist").glob("*.whl")
    subprocess.run([programs / "pip", "install", "--quiet", wheel], cwd=work, env=environ, check=True)
    return programs / "milepost"


def lay_out(source: Path, work: Path) -> None:
    """Copy the tests, which write beside themselves, and put the models where they look for them."""
    for name in ("source", "hub"):
        shutil.rmtree(work / name, ignore_errors=True)
    shutil.copytree(source / TESTS, work / "source" / TESTS)
    (work / "source" / "models").symlink_to(source / "models")
    downloads = work / "source" / TESTS / "tmp"
    downloads.mkdir(exist_ok=True)
    (downloads / "moe_shakespeare15M.gguf").symlink_to(adapter_path("attention"))
    (downloads / "stories15M-q4_0.gguf").symlink_to(model_path("attention"))
    for repository, (kind, name) in REPOSITORIES.items():
        folder = work / "hub" / f"models--{repository.replace('/', '--')}"
        (folder / "snapshots" / COMMIT).mkdir(parents=True)
        (folder / "snapshots" / COMMIT / name).symlink_to(model_path(kind))
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text(COMMIT)


def behind_milepost(milepost: Path, work: Path) -> str:
    """Write a program that the tests can start in the engine's place, and return its path."""
    script = work / "through-milepost"
    command = shlex.join([str(milepost), "run", "--", llama_server()[0]])
    script.write_text(f'#!/bin/sh\nunset PYTHONPATH\nexec {command} "$@"\n')
    script.chmod(0o755)
    return str(script)


def run_tests(arm: str, program: str, only: Collection[str] | None, options: argparse.Namespace) -> dict[str, str]:
    """Run the tests on a program, or `only` some. Return the outcome of each by its id."""
    work: Path = options.work
    outcomes = work / f"{arm}.json"
    plan = {
        "only": None if only is None else list(only),
        "left_out": BEYOND_LOOPBACK,
        "cases": options.cases,
        "repositories": list(REPOSITORIES),
        "outcomes": str(outcomes),
    }
    (work / "plan.json").write_text(json.dumps(plan))
    environ = {
        **{name: value for name, value in os.environ.items() if not name.startswith(("MILEPOST_", "LLAMA_"))},
        **llama_server()[1],
        "ENGINE_TESTS_PLAN": str(work / "plan.json"),
        "LLAMA_CACHE": str(work / "hub"),
        "LLAMA_SERVER_BIN_PATH": program,
        "LLAMA_SERVER_TEST_PORT_BASE": str(options.port),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(ROOT),
    }
    command = [sys.executable, "-m", "pytest", "unit", "-q", "--tb=short", "-m", "not slow and not heavy"]
    command += ["-p", "benchmarks.engine_tests_plugin", "-p", "pytest_timeout", "--timeout=180", "-k", options.k]
    command += ["-p", "xdist.plugin", "-n", str(options.workers), f"--basetemp={work / 'temporary'}"]
    command += [f"--ignore=unit/test_{name}.py" for name in OTHER_MODELS]
    outcomes.unlink(missing_ok=True)
    with (work / f"{arm}.log").open("w") as log:
        subprocess.run(command, cwd=work / "source" / TESTS, env=environ, stdout=log, stderr=log)
    found: dict[str, str] = json.loads(outcomes.read_text())
    return found


def compare(options: argparse.Namespace) -> int:
    """Run both arms, print what differs, and return the exit status."""
    lay_out(options.source.resolve(), options.work)
    through = behind_milepost(install_wheel(options.work), options.work)
    direct = run_tests("direct", llama_server()[0], None, options)
    passed = {test for test, outcome in direct.items() if outcome == "passed"}
    differing = passed
    for arm in ("milepost", "milepost-again"):  # some of the tests race against sleeps
        if differing:
            outcomes = run_tests(arm, through, differing, options)
            differing = {test for test in differing if outcomes.get(test) != "passed"}

    listed = set(re.findall(r"`(test_\w+)`", PAGE.read_text()))
    unlisted = {test for test in differing if test.partition("::")[2].partition("[")[0] not in listed}
    for test in sorted(differing):
        print_json({"differs": test, "listed": test not in unlisted})
    print_json({"tests": len(direct), "pass_directly": len(passed), "pass_through_run": len(passed - differing)})
    return int(bool(unlisted) or not passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("--cases", type=int, metavar="N", help="of each test's parameters, at most; default: all")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="selects tests, as pytest's does")
    parser.add_argument("--workers", type=int, default=2, metavar="N")
    parser.add_argument("--port", type=int, default=21000, help="the first of ten for each worker")
    parser.add_argument("--work", type=Path, metavar="FOLDER", help="keeps the logs, and the installed dependencies")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        options.work = (options.work or Path(folder)).resolve()
        options.work.mkdir(parents=True, exist_ok=True)
        status = compare(options)
    sys.exit(status)


if __name__ == "__main__":
    main()
