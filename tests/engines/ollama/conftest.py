import os

import pytest


@pytest.fixture(autouse=True)
def clean_surroundings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("MILEPOST_", "OLLAMA_", "LLAMA_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
