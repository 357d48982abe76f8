"""SmolVLM and Idefics3, whose text model is a Llama."""

from lorabay.model_loader.hf_config import HFConfig, read_text_config, require
from lorabay.models.llama import LlamaFamily


class SmolVLMFamily(LlamaFamily):
    def __init__(self, config: HFConfig) -> None:
        require(config.text_config, "model_type", "llama")
        super().__init__(
            read_text_config(config),
            prefix="model.text_model",
            unused_modules=("vision_model.", "connector."),
        )
