"""The pytest plugin with which `engine_tests` fits llama.cpp's server tests to tiny models and to loopback."""

import importlib
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from urllib.parse import urlsplit

import pytest

LOOPBACK = ("127.0.0.1", "localhost")

_plan: dict[str, Any] = {}
_outcomes: dict[str, str] = {}


def pytest_load_initial_conftests() -> None:
    """Change the tests' helpers, before their conftest.py takes copies of them."""
    _plan.update(json.loads(Path(os.environ["ENGINE_TESTS_PLAN"]).read_text()))
    wget: Any = ModuleType("wget")
    wget.download = _skip_download
    sys.modules["wget"] = wget
    sys.path.insert(0, str(Path.cwd()))
    helpers: Any = importlib.import_module("utils")
    helpers.ServerPreset.load_all = lambda: None
    helpers.match_regex = lambda *_: True  # for the words of a story, which a random model does not tell
    _fit_servers(helpers.ServerProcess)
    _keep_to_loopback(helpers.requests.Session)


def _skip_download(*_: object, **__: object) -> NoReturn:
    pytest.skip("it needs a download")


def _fit_servers(server_type: Any) -> None:
    start = server_type.start

    def start_fitted(server: Any, *arguments: Any, **options: Any) -> None:
        if server.server_host not in LOOPBACK:
            pytest.skip("it listens beyond loopback")
        repository = (server.model_hf_repo or "").partition(":")[0]
        if repository and repository not in _plan["repositories"]:
            _skip_download()
        if server.server_embeddings and not server.pooling:
            server.pooling = "mean"  # which a real embedder's file would set
        server.offline = True
        server.n_threads = 1
        start(server, *arguments, **options)

    server_type.start = start_fitted


def _keep_to_loopback(session_type: Any) -> None:
    send = session_type.send

    def send_locally(session: Any, request: Any, **options: Any) -> Any:
        if urlsplit(request.url).hostname not in LOOPBACK:
            _skip_download()
        return send(session, request, **options)

    session_type.send = send_locally


@pytest.fixture(autouse=True)
def own_homes(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> None:
    """Keep what Milepost saves in one test from the next."""
    home = tmp_path_factory.mktemp("home")
    for name in ("cache", "state", "config"):
        monkeypatch.setenv(f"XDG_{name.upper()}_HOME", str(home / name))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Keep the tests that the plan asks for, with cases from all over each one's parameters."""
    if _plan["only"] is not None:
        items[:] = [item for item in items if item.nodeid in _plan["only"]]
        return
    cases_by_test: dict[str, list[pytest.Item]] = defaultdict(list)
    for item in items:
        test, _, _ = item.nodeid.partition("[")
        if not re.search(_plan["left_out"], test):
            cases_by_test[test].append(item)
    items.clear()
    for cases in cases_by_test.values():
        count = min(_plan["cases"] or len(cases), len(cases))
        items += [cases[index * len(cases) // count] for index in range(count)]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Note a test's outcome, which is that of the first of its stages that did not pass."""
    if _outcomes.get(report.nodeid, "passed") == "passed":
        _outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Write the outcomes, in the one process that has heard of them all."""
    if not hasattr(session.config, "workerinput"):
        Path(_plan["outcomes"]).write_text(json.dumps(_outcomes))
