"""A Hugging Face checkpoint in the format of the compressed-tensors library."""

from __future__ import annotations

import copy
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxsurgery.errors import ExportError, SurgeryWarning, first_line
from fxsurgery.export.quantised_linears import WAY_OUT, Quantised, Scheme, quantised_linears
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ops.packing import unpacked
from fxsurgery.progress import checkpoint, progress
from fxsurgery.rewrite import Pass, Step

BACKEND = "compressed-tensors"
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


def save(model: Any, steps: Sequence[Step], final: Bundle, path: str | os.PathLike[str]) -> Path:
    """Write the model with the weights that the steps have quantised."""
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        raise ExportError(
            "A checkpoint needs the Hugging Face model itself. Capture that, whole and not from a "
            "file, and replay the steps on it. Or save a .pt2."
        )
    folder = Path(path).resolve()
    _require_replaceable(folder)
    _check_steps(steps)
    quantised = quantised_linears(model, steps, final)
    if not quantised:
        raise ExportError(
            "No step has quantised a weight. Apply passes.quantize_weights first, or use the "
            "model's own save_pretrained."
        )
    try:
        with tempfile.TemporaryDirectory(prefix=".fxsurgery-", dir=folder.parent) as scratch:
            _write_loadable(model, quantised, Path(scratch))
            checkpoint()
            folder.mkdir(exist_ok=True)
            stale = {old for pattern in _WEIGHT_FILES for old in folder.glob(pattern)}
            for file in Path(scratch).iterdir():
                stale.discard(file.replace(folder / file.name))
            for file in stale:
                file.unlink()
    except OSError as error:
        raise ExportError(
            f"Cannot write {folder}: {error.strerror or error}. Choose a folder inside one that "
            "exists and has room."
        ) from error
    return Path(path)


def _require_replaceable(folder: Path) -> None:
    config = folder / "config.json"
    if folder.is_file():
        raise ExportError(f"A checkpoint is a folder, and {folder} is a file. Choose another name.")
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    if (config.exists() or has_weights) and not (
        config.is_file() and BACKEND.encode() in config.read_bytes()
    ):
        raise ExportError(
            f"{folder} holds another model, which would be lost. Choose a new folder."
        )


def _check_steps(steps: Sequence[Step]) -> None:
    left_out = []
    for index, step in enumerate(steps):
        lossy = [site for site in step.sites if site.accuracy == "lossy"]
        if step.changed and not isinstance(step.action, Pass):
            raise ExportError(
                f"A checkpoint holds weights alone, and cannot express step {index}, {step.name}. "
                + WAY_OUT
            )
        left_out += [step.name] * (len(lossy) < len(step.sites))
    if left_out:
        warnings.warn(
            f"A checkpoint cannot express {', '.join(dict.fromkeys(left_out))}. It leaves that "
            "out, which changes only the speed and the rounding.",
            SurgeryWarning,
            stacklevel=4,
        )


def _write_loadable(model: Any, quantised: dict[str, Quantised], folder: Path) -> None:
    """In the first form that ``from_pretrained`` reads. The usual one comes first."""
    kinds = {each.scheme.to for each in quantised.values()}
    # Some models' initialisers read each ``weight``, which a module with words of codes lacks. And
    # transformers cannot undo some of its own conversions in a quantised checkpoint.
    for in_words, original in product((True, False) if "int8" in kinds else (True,), (True, False)):
        keys = _write(model, quantised, folder, in_words=in_words, original=original)
        checkpoint()
        if not (failure := _why_unloadable(model, keys, folder)):
            if not (in_words and original):
                warnings.warn(
                    f"transformers cannot load {type(model).__name__} from the usual form of a "
                    "checkpoint, so this has another. Other loaders, such as vLLM's, may fail.",
                    SurgeryWarning,
                    stacklevel=4,
                )
            return
    wider = ", or int8 in place of int4," if "int4" in kinds else ""
    raise ExportError(
        f"transformers cannot load a quantised {type(model).__name__} from this checkpoint "
        f"({failure}). No file has changed. Save a .pt2, which holds every step. If the error is "
        f"about a module's weight, skip= for that module{wider} may do."
    )


def _why_unloadable(model: Any, keys: set[str], folder: Path) -> str | None:
    import transformers

    load = partial(type(model).from_pretrained, folder, use_kernels=False)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its report may be of a form that we then drop.
    try:
        with torch.random.fork_rng([]):
            if transformers.utils.is_accelerate_available():
                load(device_map="meta")  # Here a failure does not first fill what is missing.
            loaded, report = load(output_loading_info=True)  # It maps the files.
    except Exception as error:
        return first_line(error)
    finally:
        transformers.logging.set_verbosity(verbosity)
    # What only one of the two models has may be due to an argument of its class.
    new = keys - model.state_dict().keys()
    lost = keys.intersection(report["missing_keys"]) | (new - loaded.state_dict().keys())
    return f"it would lose {min(lost)}" if lost else None


def _write(
    model: Any, quantised: dict[str, Quantised], folder: Path, *, in_words: bool, original: bool
) -> set[str]:
    """Returns the keys. ``original`` stores them as the family's published checkpoints do."""
    try:
        from compressed_tensors.compressors import BaseCompressor, ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig
    except ImportError as error:
        raise ExportError(
            f"This needs compressed-tensors ({error}). Install fxsurgery's extra 'checkpoint'."
        ) from error

    tied = _to_untie(model, quantised)
    targets: dict[Scheme, list[str]] = defaultdict(list)
    for name, each in quantised.items():
        targets[each.scheme].append(name)
    schemes = {ours: _their_scheme(ours, names, in_words) for ours, names in targets.items()}
    state = model.state_dict()
    with progress("Packing", len(quantised)) as advance:
        for name, (packed, scheme) in quantised.items():
            weight, theirs = state.pop(f"{name}.weight"), schemes[scheme]
            # In float32 the library rounds these values to the very codes that they came from.
            given = {"weight": unpacked(*packed, weight.shape[1])}
            given["weight_scale"] = packed.scales[..., 0].float()
            if scheme.to == "int4":
                given["weight_zero_point"] = (packed.scales[..., 1] - 8).to(torch.int8)
            made = BaseCompressor.get_value_from_registry(theirs.format).compress(given, theirs)
            made["weight_scale"] = made["weight_scale"].to(weight.dtype)
            state |= {f"{name}.{key}": each.contiguous().cpu() for key, each in made.items()}
            advance()
    # Of tensors that share memory, save_pretrained keeps one.
    state |= {key: state[key].clone() for key in tied if key in state}
    keys = set(state)
    model.save_pretrained(folder, state_dict=state, save_original_format=original)
    if tied:
        _untied(copy.deepcopy(model.config)).save_pretrained(folder)
    formats = {scheme.format for scheme in schemes.values()}
    described = QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(schemes.values())},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=[n for n, m in model.named_modules() if type(m) is nn.Linear and n not in quantised],
    )
    ModelCompressor(quantization_config=described).update_config(str(folder))
    return keys


def _to_untie(model: Any, quantised: dict[str, Quantised]) -> list[str]:
    """One setting makes all ties. If a quantised weight is in one: every key that they fill."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if {*ties, *ties.values()}.isdisjoint(f"{name}.weight" for name in quantised):
        return []
    configs = (getattr(module, "config", None) for module in model.modules())
    if any(getattr(config, "is_encoder_decoder", False) for config in configs):
        raise ExportError(  # There the setting does more than tie the head.
            f"A checkpoint cannot untie the head of {type(model).__name__} from its embeddings. "
            "Quantise with skip= for the head."
        )
    return list(ties)


def _untied(config: Any) -> Any:
    if getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    for part in vars(config).values():
        if hasattr(part, "sub_configs"):
            _untied(part)
    return config


def _their_scheme(scheme: Scheme, targets: list[str], in_words: bool) -> Any:
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(
        num_bits=4 if scheme.to == "int4" else 8,
        type="float" if scheme.to == "fp8" else "int",
        symmetric=scheme.to != "int4",
        strategy="group" if scheme.group else "channel",
        group_size=scheme.group,
    )
    of_tokens = QuantizationArgs(num_bits=8, type="float", strategy="token", dynamic=True)
    format = "float-quantized" if scheme.fp8_activations else "naive-quantized"
    in_words = scheme.to == "int4" or (scheme.to == "int8" and in_words)
    return QuantizationScheme(
        targets=targets,
        weights=weights,
        input_activations=of_tokens if scheme.fp8_activations else None,
        format="pack-quantized" if in_words else format,
    )
