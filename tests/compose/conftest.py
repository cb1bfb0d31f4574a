"""The files in docker/, under a real podman. `make compose` runs these."""

from contextlib import ExitStack

import pytest

from rig.containers import Project, podman_service
from rig.make_models import model_path
from rig.tools import llama_server
from tests.compose.user import ADMIN_KEY, API_KEY, USER_KEY


@pytest.fixture(scope="session")
def podman(tmp_path_factory):
    llama_server()  # the engines' images are made of it
    with podman_service(tmp_path_factory.mktemp("podman")) as running:
        running.make_image("python", "python:3.13-slim")
        yield running


@pytest.fixture
def project(podman):
    """`project("compose.yaml", VARIABLE="value")` is that file, built. All of it is removed after the test."""
    model = model_path("hybrid").resolve()
    usual = {"MILEPOST_ADMIN_KEY": ADMIN_KEY, "MILEPOST_API_KEY": API_KEY, "MILEPOST_USER": f"ann={USER_KEY}"}
    usual |= {"MODEL_FILE": str(model), "MODEL_DIR": str(model.parent), "CONTEXT": "32768"}
    with ExitStack() as stack:

        def build(file, **variables):
            made = Project(podman, file, usual | variables)
            made.build()
            stack.callback(made.compose, "down", "--volumes", "--timeout=0")
            stack.callback(lambda: print(made.compose("logs", "--tail=40")))
            return made

        yield build
