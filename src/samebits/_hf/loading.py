"""Loads a causal language model, and refuses a bad one before its weights are read."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch

from samebits._core.errors import UsageError, describe
from samebits._core.records.environment import describe_env, pick_device
from samebits._core.records.record import Env
from samebits._core.suites.dtypes import FLOATS, dtype_name

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_OLDEST = (5, 13)  # as in pyproject.toml. Before it, prompt lookup crashes without a stop token

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_QUANTISED = re.compile(
    r"(?<![a-z0-9])(i?q[1-8]_[a-z0-9]+(_[smlx]+)?"
    r"|awq|gptq|bnb|(int|nf|(mx|nv)?fp)[48]|w[48]a\d+|[2-8]-?bit)(?![a-z0-9])"
)


@dataclass(frozen=True)
class Source:
    """A model that is known to be usable, with everything but its weights."""

    name: str
    config: Any
    tokenizer: Any | None  # None for a folder that has no tokenizer files
    trust_remote_code: bool
    gguf: Any | None = None  # the GgufFile, if it is one
    generation_config: Any | None = None  # which may list more end-of-text tokens

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def vocabulary(self) -> int:
        return int(self.text_config.vocab_size)

    @property
    def trained_length(self) -> int | None:
        lengths = (getattr(self.text_config, key, None) for key in _LENGTH_KEYS)
        return next((n for n in lengths if isinstance(n, int) and n > 0), None)

    @property
    def position_limit(self) -> int | None:
        """The length of the model's position table. None if it computes positions as it goes."""
        config = self.text_config
        computed = getattr(config, "rope_parameters", None) or getattr(config, "alibi", False)
        return None if computed else self.trained_length

    @property
    def rope_switch(self) -> int | None:
        """The length past which longrope changes the angles of every position in a pass."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        longrope = rope.get("rope_type") == "longrope"
        return rope.get("original_max_position_embeddings") if longrope else None

    @property
    def template_has_date(self) -> bool:
        """Whether the chat template writes today's date into each prompt, as Llama 3.2's does."""
        return "strftime_now" in str(getattr(self.tokenizer, "chat_template", None))

    @property
    def is_moe(self) -> bool:
        counts = (getattr(self.text_config, key, None) for key in _EXPERT_KEYS)
        return any(isinstance(count, int) and count > 1 for count in counts)

    @property
    def is_quantised_gguf(self) -> bool:
        return self.gguf is not None and self.gguf.is_quantised

    @property
    def end_tokens(self) -> set[int]:
        holders = self.text_config, self.tokenizer, self.generation_config
        ids = [getattr(holder, "eos_token_id", None) for holder in holders]
        flat = (token for x in ids for token in (x if isinstance(x, list) else [x]))
        return {token for token in flat if token is not None and 0 <= token < self.vocabulary}

    def lacks_weights_of(self, name: str) -> bool:
        """Tell whether a name like x-Q4_K_M.gguf states a quantisation that this model lacks."""
        theirs, ours = (_QUANTISED.search(Path(text).name.lower()) for text in (name, self.name))
        quantised = self.is_quantised_gguf or getattr(self.config, "quantization_config", None)
        return bool(theirs and (not quantised or (ours and ours[0] != theirs[0])))

    def spell(self, ids: Any) -> str:
        if self.tokenizer is None:
            return " ".join(f"<{token}>" for token in ids)
        return str(self.tokenizer.decode(ids))


def refuse_old_transformers() -> None:
    from transformers import __version__

    if tuple(map(int, __version__.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise UsageError(
            f"this needs transformers {oldest} or later, but {__version__} is installed. "
            f'Run pip install --upgrade "transformers>={oldest},<6"'
        )


def open_model(name: str, trust_remote_code: bool = False) -> Source:
    """Read the configuration and tokenizer of a hub name, a folder or a GGUF file."""
    if find_spec("transformers") is None:
        raise UsageError(
            "this needs transformers. Install the extra `models`: in a checkout of samebits, "
            'run pip install ".[models]"'
        )
    import transformers

    refuse_old_transformers()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    path = Path(name).expanduser()
    if path.is_file():
        return _open_gguf(path)
    if path.is_dir() and not (path / "config.json").is_file():
        raise UsageError(f"{name} is not a model's folder: it has no config.json")
    if not path.exists() and (not name or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"cannot find the model {name!r}: there is no such folder")
    name = str(path) if path.is_dir() else name
    with _explained(name, "find the model"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    _require_causal(name, config, trust_remote_code)
    generation_config = None
    with suppress(OSError, ValueError):  # many models have none
        generation_config = transformers.GenerationConfig.from_pretrained(name)
    tokenizer = _tokenizer(name, trust_remote_code)
    return Source(name, config, tokenizer, trust_remote_code, None, generation_config)


def _open_gguf(path: Path) -> Source:
    from samebits._hf.gguf_file import GgufFile

    with _explained(str(path), "read the model"):
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UsageError(f"{path} is a file, but not GGUF. Give the model's folder")
        gguf = GgufFile(path)
    _require_causal(str(path), gguf.config, False)
    return Source(str(path), gguf.config, gguf.tokenizer, False, gguf)


def choose_dtype(source: Source, wanted: object | None) -> str:
    """Return our name for the dtype asked for, or else for the checkpoint's."""
    if wanted is None:
        saved = getattr(source.config, "dtype", None)
        return next((name for name, dtype in DTYPES.items() if dtype == saved), "fp32")
    if (name := dtype_name(wanted)) not in FLOATS:
        raise UsageError(f"a model cannot run in {name}. Choose from: {', '.join(FLOATS)}.")
    return name


def load_model(source: Source, dtype: str | torch.dtype, device: object | None = None) -> Any:
    """Load the model in evaluation mode. The device defaults to the GPU if there is one."""
    import transformers

    place = pick_device(device)
    auto: Any = transformers.AutoModelForCausalLM
    if _needs_vision_class(source.config):
        auto = transformers.AutoModelForImageTextToText
    pretrained = auto.from_pretrained
    load: Any = partial(pretrained, source.name, trust_remote_code=source.trust_remote_code)
    # Some versions of transformers choose SDPA for such a model, and SDPA leaves the cap out.
    capped = getattr(source.text_config, "attn_logit_softcapping", None)
    with _explained(source.name, "load the weights of"):
        model, report = (source.gguf.model if source.gguf else load)(
            dtype=DTYPES[dtype] if isinstance(dtype, str) else dtype,
            attn_implementation="eager" if capped else None,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(
                f"{source.name} is not a whole causal language model: its checkpoint lacks "
                f"{missing[0]}{f' and {len(missing) - 1} more' if missing[1:] else ''}"
            )
        return model.to(place).eval().requires_grad_(False)


def model_env(device: torch.device, model: object = None) -> Env:
    """Describe the machine, with transformers' version unless `model` does not come from it."""
    env = describe_env(device)
    modules = (kind.__module__ for kind in type(model).__mro__)
    if model is None or any(module.startswith("transformers.") for module in modules):
        flags = env.flags | {"transformers": sys.modules["transformers"].__version__}
        return msgspec.structs.replace(env, flags=flags)
    return env


def check_length(source: Source, length: int, what: str, warn: Callable[[str], None]) -> None:
    """Refuse `what`, which fills `length` positions, if it overruns a position table."""
    trained = source.trained_length
    if trained is None or length <= trained:
        return
    if source.position_limit is not None:
        raise UsageError(
            f"{what} needs {length:,} positions, but the position table of {source.name} "
            f"ends at {trained:,}"
        )
    warn(f"{what} needs {length:,} positions, past the {trained:,} that the model was trained on")


def _needs_vision_class(config: Any) -> bool:
    """Whether this is a vision-language model with no class for text alone. We feed it text."""
    import transformers

    for_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return not for_text and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _require_causal(name: str, config: Any, trust_remote_code: bool) -> None:
    import transformers

    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        what = "an encoder-decoder model"
    elif kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    ):
        what = "an encoder-only model"  # which transformers would load, and run without a mask
    elif getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        what = "a model whose prompt attends in both directions"  # so a cache must change it
    elif kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _needs_vision_class(config):
        return
    elif "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        if trust_remote_code:
            return
        raise _needs_remote_code(name)
    else:
        what = "a model that does not generate text"
    raise UsageError(
        f"{name} is {what} ({config.model_type}). samebits needs a causal language model, "
        "such as HuggingFaceTB/SmolLM2-135M-Instruct"
    )


def _tokenizer(name: str, trust_remote_code: bool) -> Any | None:
    import transformers

    patterns = ("tokenizer*", "vocab*", "*.model", "*.tiktoken")
    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in patterns):
        return None
    with _explained(name, "load the tokenizer of"):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def _needs_remote_code(name: str) -> UsageError:
    return UsageError(
        f"{name} needs its own Python code, which was not run. "
        "If you have read that code and trust it, add --trust-remote-code"
    )


@contextmanager
def _explained(name: str, action: str) -> Iterator[None]:
    # transformers, the hub and safetensors raise many unrelated types for a bad model.
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _needs_remote_code(name) from None
        raise UsageError(f"cannot {action} {name!r}. {describe(error)}") from None
