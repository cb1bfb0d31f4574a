"""What a user installs has all that it needs: no checkout, and none of the development dependencies."""

import asyncio
import subprocess
import sys

import pytest

from rig.tools import ROOT, Unavailable, find_program
from tests.acceptance.test_sdks import chat


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode and "Failed to establish a new connection" in output:
        raise Unavailable("pip cannot reach a package index")
    assert done.returncode == 0, output
    return done.stdout


def built_wheel(folder):
    # `build` makes the wheel from the source archive, which proves that complete too.
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, cwd=folder)
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel


def git_url(folder):
    find_program("git")
    if not (ROOT / ".git").exists():
        raise Unavailable("this copy of the project is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(600)  # it downloads every dependency
async def test_milepost_installed_from_a_wheel_or_from_git_serves_outside_the_checkout(
    tmp_path, llama, milepost_process
):
    engine, programs = await llama("attention"), tmp_path / "venv" / "bin"
    await asyncio.to_thread(run, sys.executable, "-m", "venv", "venv", cwd=tmp_path)

    def install(source):
        """Replace Milepost alone, so that the dependencies are fetched once."""
        run(programs / "pip", "uninstall", "--yes", "milepost", cwd=tmp_path)
        run(programs / "pip", "install", "--no-compile", source(tmp_path), cwd=tmp_path)

    for source in (built_wheel, git_url):
        await asyncio.to_thread(install, source)
        milepost = await milepost_process(engine, program=programs / "milepost", env={"PYTHONPATH": ""})
        answer = await chat(milepost.url, stream=True)
        await milepost.stop()

        assert answer.text
        assert int(answer.headers["x-milepost-prompt-tokens"]) == answer.prompt_tokens


def test_the_tokenizers_folder_does_not_shadow_hugging_faces_package():
    script = "import tokenizers; print(tokenizers.Tokenizer.__name__)"
    assert run(sys.executable, "-c", script, cwd=ROOT).strip() == "Tokenizer"
