import re
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from milepost.cli.serve import parse
from milepost.cli.settings import read_over_defaults
from milepost.config import BackendSettings
from milepost.config.errors import ConfigError
from milepost.config.kinds import BOOLEAN, SECONDS, SIZE
from milepost.engines.settings import backend_settings

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS / "settings.md").read_text() + (DOCS / "backends.md").read_text()


def from_file(text, *flags, encoding="utf-8"):
    Path("m.toml").write_bytes(text.encode(encoding))
    return parse(["--config", "m.toml", *flags])


def test_the_tables_of_settings_in_the_docs_are_current():
    subprocess.run([sys.executable, DOCS.parent / "scripts" / "write-settings-pages.py", "--check"], check=True)


def test_the_references_example_file_is_valid():
    settings, warnings = from_file(re.search(r"```toml\n(.*?)```", REFERENCE, re.DOTALL)[1])
    assert (len(settings.backends), warnings) == (3, [])


def test_a_flag_beats_a_variable_which_beats_the_file(monkeypatch):
    monkeypatch.setenv("MILEPOST_PORT", "2")
    monkeypatch.setenv("MILEPOST_MAX_CHAINS", "2")
    monkeypatch.setenv("MILEPOST_MAX_BODY", "")
    settings, _ = from_file('backend = ["x:1"]\nport = 3\nmax-chains = 3\nmax-body = 3', "--port", "1")
    assert (settings.port, settings.max_chains, settings.max_body, settings.host) == (1, 2, 3, "127.0.0.1")


def test_lists_are_repeated_flags_or_comma_separated_variables(monkeypatch):
    monkeypatch.setenv("MILEPOST_BACKEND", "x:1, y:2,")
    settings, _ = parse(["--pass", "/slots", "--pass=/sleep"])
    assert [backend.name for backend in settings.backends] == ["x:1", "y:2"]
    assert settings.passes == ("/slots", "/sleep")


def test_a_backend_flag_replaces_the_files_backends_and_says_so():
    settings, warnings = from_file('[[backend]]\nurl = "x:1"', "--backend", "y:2")
    assert [backend.name for backend in settings.backends] == ["y:2"]
    assert warnings == ["--backend replaces the backends of m.toml: backend"]


def test_a_table_finds_its_ca_file_beside_the_config_file(monkeypatch):
    Path("etc").mkdir()
    trustme.CA().cert_pem.write_to_path("etc/ca.pem")
    Path("etc/m.toml").write_text('[[backend]]\nurl = "https://x"\nca-file = "ca.pem"\nmodels = "m"\ncache-ram = -1')
    monkeypatch.setenv("MILEPOST_CONFIG", "etc/m.toml")
    expected = backend_settings(url="https://x", name="x:443", ca_file=Path("etc/ca.pem"), models=("m",), cache_ram=-1)
    assert parse([])[0].backends == (expected,)


@pytest.mark.parametrize(
    ("typed", "url", "name"),
    [
        ("localhost:8080", "http://localhost:8080", "localhost:8080"),
        ("http://x:1/", "http://x:1", "x:1"),
        ("HTTP://X:80/v1/", "http://x", "x:80"),
        ("https://x/team/v1", "https://x/team", "x:443"),
        ("x:1/v1/chat/completions", "http://x:1", "x:1"),
        ("[0:0::1]:8080/v1", "http://[::1]:8080", "[::1]:8080"),
        ("http-pool:1", "http://http-pool:1", "http-pool:1"),
        ("v1", "http://v1", "v1:80"),
    ],
)
def test_backend_urls_are_accepted_as_people_type_them(typed, url, name):
    assert parse(["--backend", typed])[0].backends == (BackendSettings(url, name),)


@pytest.mark.parametrize(
    ("kind", "typed", "value"),
    [
        (SIZE, "64MiB", 64 * 2**20),
        (SIZE, "20GB", 20 * 10**9),
        (SIZE, "1.5 k", 1536),
        (SIZE, 100, 100),
        (SECONDS, "500ms", 0.5),
        (SECONDS, "30m", 1800),
        (SECONDS, 2.5, 2.5),
        (BOOLEAN, "Off", False),
        (BOOLEAN, True, True),
    ],
)
def test_settings_accept_values_with_units(kind, typed, value):
    assert kind.read(typed) == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_file_from_any_editor_is_read(encoding, newline):
    settings, _ = from_file(newline.join(["port = 9", "[[backend]]", 'url = "x"', 'models = ["é"]']), encoding=encoding)
    assert (settings.port, settings.backends[0].models) == (9, ("é",))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("model", ["e", "é"])
def test_utf_16_without_a_byte_order_mark_is_refused_by_name(encoding, model):
    with pytest.raises(ConfigError, match="byte order mark"):
        from_file(f'backend = ["{model}"]', encoding=encoding)


def test_too_few_prompt_cache_entries_become_one_with_a_warning():
    settings, warnings = from_file('[[backend]]\nurl = "x"\nprompt-cache-entries = 0')
    assert settings.backends[0].options["prompt_cache_entries"] == 1
    assert warnings == ["m.toml: backend 1: prompt-cache-entries: 0 is too low; using 1"]


def test_unknown_variables_and_those_of_a_kubernetes_service_only_warn(monkeypatch):
    monkeypatch.setenv("MILEPOST_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("MILEPOST_APIKEY", "hunter2")
    monkeypatch.setenv("MILEPOST_TEST_MODELS", "/models")
    settings, (typo, service) = parse(["--backend", "x"])
    assert settings.port == 8800
    assert typo == "unknown variable MILEPOST_APIKEY is ignored; did you mean MILEPOST_API_KEY?"
    assert "Kubernetes" in service


def test_a_variable_may_hold_a_file_with_an_item_on_each_line():
    users = {"MILEPOST_BACKEND": "127.0.0.1:1", "MILEPOST_USER": "ann=1\r\n\r\nbob=2\n"}
    settings, _, _ = read_over_defaults({}, users, {})
    assert [(user.name, user.key) for user in settings.users] == [("ann", "1"), ("bob", "2")]
