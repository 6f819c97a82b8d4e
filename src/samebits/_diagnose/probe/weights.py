"""The GGUF file that a llama.cpp or Ollama server has loaded, as the server describes it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from samebits._diagnose.probe.connection import Connection, Declined
from samebits._diagnose.probe.engines import LLAMA_CPP, OLLAMA, ServerEngine

# The narrowest dtype that these engines compute in, by file type. Their KV cache is fp16.
_DTYPES = {"F32": "fp16", "F16": "fp16", "BF16": "bf16"}
_FILE_TYPE = re.compile(r"(?<![A-Z\d])(B?F16|F32|[IT]?Q\d(_[A-Z\d]{1,3})+|MXFP4)(?![A-Z\d])")


@dataclass(frozen=True)
class Weights:
    path: str | None = None  # only if this machine can read it. It is printed, and never stored
    file_type: str | None = None

    @property
    def quantisation(self) -> str | None:
        return None if self.file_type in _DTYPES else self.file_type

    @property
    def dtype(self) -> str:
        """The dtype to diagnose with. For a quantised file, `diagnose` adds 8-bit activations."""
        return _DTYPES.get(self.file_type or "", "bf16")


async def find_weights(connection: Connection, engine: ServerEngine, model: str | None) -> Weights:
    """Ask the server. A model's name need not say that it is quantised, and Ollama's seldom do."""
    root, path, described = connection.address.root, "", ""
    with suppress(Declined, LookupError, TypeError):
        if engine is OLLAMA:
            shown, _ = await connection.send(f"{root}/api/show", {"model": model})
            described, modelfile = shown["details"]["quantization_level"], shown["modelfile"]
            if not re.search("(?m)^ADAPTER ", modelfile):
                path = re.findall("(?m)^FROM (.*)", modelfile)[0]
        elif engine is LLAMA_CPP:
            properties, _ = await connection.send(f"{root}/props")
            path = properties["model_path"]
            described = os.path.basename(path).upper()  # it gives no type, but GGUF names state it
    file_type = _FILE_TYPE.search(str(described))
    readable = file_type and os.path.isfile(str(path)) and os.access(str(path), os.R_OK)
    return Weights(str(path) if readable else None, file_type[0] if file_type else None)
