"""A plug-in for axolotl. Its YAML names it: `plugins: [crossent_triton.integrations.axolotl.Plugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel
from torch import nn

from ..hf import patch
from ..hf.automatic import patch_trl_when_needed


class CrossentArguments(BaseModel):
    """The keys that the plug-in adds to the YAML. They are the options of `hf.patch`, with a prefix."""

    crossent_gradient_tolerance: float | None = None
    crossent_max_workspace_bytes: int | None = None


class Plugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.{CrossentArguments.__name__}"

    def post_model_load(self, cfg: Any, model: nn.Module) -> None:
        options = {name.removeprefix("crossent_"): cfg.get(name) for name in CrossentArguments.model_fields}
        patch(model, lazy=True, **options)
        patch_trl_when_needed(**options)
