from tests.engines.ollama.conftest import clean_surroundings  # noqa: F401
