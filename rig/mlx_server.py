"""This module runs a real mlx-lm server on one of the models of `hf_models`."""

from pathlib import Path

from rig.hf_models import hf_model_path
from rig.servers import Argument, Server
from rig.tools import MLX_LM, installed_program


def mlx_program(name: str = "mlx_lm.server") -> Path:
    return installed_program(MLX_LM, name, make_target="engines")


def mlx_environment(folder: Path, has_hub_cache: bool = True) -> dict[str, str]:
    """Return the variables that keep mlx-lm on one core, with `folder`/hub as its Hugging Face cache."""
    # /v1/models lists the Hugging Face cache, and breaks off if that folder is missing.
    hub_cache = folder / "hub"
    if has_hub_cache:
        hub_cache.mkdir(exist_ok=True)
    return {
        "HF_HUB_CACHE": str(hub_cache),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # it is installed uncompiled, so the first start compiles for the rest
    }


class MlxServer(Server):
    """This is `mlx_lm.server`. A request names its model "default_model"; any other name is loaded as a path."""

    def __init__(self, kind: str, *flags: Argument, folder: Path, has_hub_cache: bool = True) -> None:
        env = mlx_environment(folder, has_hub_cache) | {"PYTHONPATH": ""}
        super().__init__([mlx_program(), "--model", hf_model_path(kind), *flags], folder, label="mlx-lm", env=env)
