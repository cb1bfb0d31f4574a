"""A real Ollama with a home of its own, serving one of the models of `make_models`."""

from pathlib import Path

from ollama import AsyncClient

from rig.make_models import model_path
from rig.servers import Server
from rig.tools import find_program

CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


class OllamaServer(Server):
    def __init__(self, folder: Path) -> None:
        super().__init__([], folder, label="ollama", ready_path="/api/version")
        home = folder / f"ollama-{self.port}"
        home.mkdir()
        self._blobs: dict[str, str] = {}  # Ollama hangs up on the upload of one that it has
        self.command = [find_program("ollama"), "serve"]  # it takes its address from the environment
        self.env = {name: value for name, value in self.env.items() if not name.startswith("OLLAMA_")} | {
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": self.name,
            "OLLAMA_NO_CLOUD": "1",
        }

    async def add(self, name: str, kind: str) -> None:
        """Uploads the file; nothing is pulled."""
        async with AsyncClient(self.url) as client:
            if kind not in self._blobs:
                self._blobs[kind] = await client.create_blob(model_path(kind))
            files = {"model.gguf": self._blobs[kind]}
            await client.create(name, files=files, template=CHATML, parameters={"num_thread": 1, "num_predict": 4})
