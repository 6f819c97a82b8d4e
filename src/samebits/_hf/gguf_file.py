"""Loads a GGUF file as a transformers model, with its weights dequantised exactly."""

import io
from contextlib import redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from samebits._core.errors import UsageError

_FLOATS = {"F32", "F16", "BF16"}


class GgufFile:
    def __init__(self, path: Path) -> None:
        import gguf

        self.path, self.reader = path, gguf.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}
        self.is_quantised = any(t.tensor_type.name not in _FLOATS for t in self.tensors.values())
        self.config = self._load(transformers.AutoConfig)
        self.tokenizer = self._load(transformers.AutoTokenizer)
        scalings = [field for key, field in self.reader.fields.items() if "scaling.type" in key]
        scaled = any(field.contents() != "none" for field in scalings)
        rope = getattr(self.config, "rope_parameters", None) or {}
        scaled |= "rope_factors_long.weight" in self.tensors
        if scaled and rope.get("rope_type") == "default":
            raise UsageError(f"{path} scales its RoPE in a way that transformers does not load")

    def model(self, dtype: torch.dtype, **options: Any) -> tuple[Any, Any]:
        """Return the model and transformers' report on loading it."""
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        config = type(self.config).from_dict(self.config.to_dict())
        model, report = kind.from_pretrained(
            None, config=config, state_dict=dict(self._weights), dtype=dtype, **options
        )
        # Llama 3's scaling is stored as a tensor of divisors, which the loader leaves out.
        if (divisors := self.tensors.get("rope_freqs.weight")) is not None:
            for name, frequencies in model.named_buffers():
                if name.endswith(".inv_freq") and config.rope_parameters["rope_type"] == "default":
                    frequencies /= torch.tensor(divisors.data)
        return model, report

    @cached_property
    def _weights(self) -> dict[str, torch.Tensor]:
        # Newer releases would otherwise keep the blocks packed, and fetch kernels for them.
        unpacked = getattr(transformers, "GgufConfig", lambda dequantize: None)(dequantize=True)
        options = {"quantization_config": unpacked, "output_loading_info": True}
        model, report = self._load(
            transformers.AutoModelForCausalLM, dtype=torch.float32, **options
        )
        return {k: x for k, x in model.state_dict().items() if k not in report["missing_keys"]}

    def _load(self, kind: Any, **options: Any) -> Any:
        # transformers would parse the file five times, for seconds each, and always draws a bar.
        with patch("gguf.GGUFReader", lambda *_: self.reader), redirect_stderr(io.StringIO()):
            return kind.from_pretrained(
                self.path.parent, gguf_file=str(self.path.absolute()), **options
            )
