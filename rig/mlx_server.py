"""This module runs a real mlx-lm server on one of the models of `hf_models`."""

from pathlib import Path

from rig.hf_models import hf_model_path
from rig.servers import Argument, Server
from rig.tools import MLX_LM, installed_program


class MlxServer(Server):
    """This is `mlx_lm.server`. A request names its model "default_model"; any other name is loaded as a path."""

    def __init__(self, kind: str, *flags: Argument, folder: Path, has_hub_cache: bool = True) -> None:
        program = installed_program(MLX_LM, "mlx_lm.server", make_target="engines")
        # /v1/models lists the Hugging Face cache, and breaks off if that folder is missing.
        hub_cache = folder / "hub"
        if has_hub_cache:
            hub_cache.mkdir(exist_ok=True)
        env = {
            "HF_HUB_CACHE": str(hub_cache),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": "",
            "PYTHONDONTWRITEBYTECODE": "",  # it is installed uncompiled, so the first start compiles for the rest
        }
        super().__init__([program, "--model", hf_model_path(kind), *flags], folder, label="mlx-lm", env=env)
