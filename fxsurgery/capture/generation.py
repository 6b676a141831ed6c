"""Capture a Hugging Face model as the entries that generating text needs."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.export.graph_signature import OutputKind, OutputSpec

from fxsurgery.capture.entries import bundled
from fxsurgery.capture.modules import capture
from fxsurgery.capture.state import Irreversible, undone_afterwards
from fxsurgery.errors import CaptureError, first_line
from fxsurgery.ir import graphs, mode_shims, nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import CACHE, DECODE, ENCODE, ENCODED_LIKE, PREFILL, Generation
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree

_EXAMPLE_LENGTH = 128
# A scan that loops over chunks keeps the example's count of them.
_EXAMPLE_LENGTH_IN_ONE_CHUNK = 50
_SHORTEST_CACHE = 8
_OF_MODEL_CODE = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def capture_generation(model: Any, max_length: int, batch: int, logits_to_keep: int) -> Bundle:
    """The cache starts out as the example prompt leaves it, so that ``decode`` has real work."""
    _check_options(max_length=(max_length, _SHORTEST_CACHE), batch=(batch, 1))
    if logits_to_keep not in (0, 1):
        raise CaptureError("logits_to_keep is 1, for the last position's logits, or 0 for all.")
    _check_model(model)
    from fxsurgery.capture.cached_model import WAY_OUT, CachedModel

    generation = _described(model, max_length, batch)
    cached = CachedModel(model, max_length, logits_to_keep)
    examples = _examples(model, generation, cached.only_attends)
    made: dict[str, Tensor] = {}
    with (
        undone_afterwards(cached, model.device),
        _refusing_state_in_python(cached),
        torch.no_grad(),
    ):
        for entry in (*examples, PREFILL):
            try:
                made |= _writes_of(getattr(cached, entry), examples[entry])
                cached.keep(made)
            except Irreversible as error:
                raise CaptureError(
                    f"for_generation runs {type(model).__name__} once, and its {entry} does what "
                    "cannot be undone, such as a collective or a write to a tensor subclass. "
                    + WAY_OUT
                ) from error
            except _OF_MODEL_CODE as error:
                if model.device.type == "meta":
                    raise CaptureError(
                        f"{type(model).__name__} does not run on the meta device, where tensors "
                        f"have no values ({entry}: {first_line(error)}). Load it with its weights, "
                        "and capture that."
                    ) from error
                raise CaptureError(
                    f"{type(model).__name__} does not run with a static cache "
                    f"({entry}: {first_line(error)}). {WAY_OUT}"
                ) from error
    cached.keep(made)
    programs = []
    for entry, example in examples.items():
        is_text = entry != DECODE and not example[0].is_floating_point()
        sizes = [{1: Dim.AUTO(min=1, max=max_length)} if is_text else None for _ in example]
        program = _writing_its_cache(capture(getattr(cached, entry), example, None, (*sizes,)))
        name = type(model).__name__
        programs.append(dataclasses.replace(program, name=name, entry=entry, generation=generation))
    return bundled(programs)


def _writes_of(entry: Any, example: tuple[Tensor, ...]) -> dict[str, Tensor]:
    if not example[0].is_meta:
        return dict(entry(*example)[1])
    # Unless it sees a trace, transformers reads masks' values and picks kernels that fakes lack.
    with (
        tracing_lock(),
        shims.quietly(),
        mode_shims.as_if_compiling(),
        shims.FakeTensorMode(allow_non_fake_inputs=True) as mode,
    ):
        writes = entry(*map(mode.from_tensor, example))[1]
    return {key: example[0].new_empty(t.shape, dtype=t.dtype) for key, t in writes.items()}


def random_tokens(config: Any, *shape: int, seed: int) -> Tensor:
    count = config.get_text_config(decoder=True).vocab_size
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def longest_sequence(config: Any, max_length: int) -> int:
    """How far a run may go before the cache, or a table of positions, ends."""
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, f"max_{n}", None) for n in ("target_positions", "position_embeddings"))
    return min(max_length, next(filter(None, limits), max_length))


def _check_options(**options: tuple[Any, int]) -> None:
    for name, (value, least) in options.items():
        if type(value) is not int or value < least:
            raise CaptureError(f"{name} is a whole number of at least {least}, not {value!r:.40}.")


def _check_model(model: Any) -> None:
    name = type(model).__name__
    if not (
        isinstance(model, nn.Module) and hasattr(model, "generate") and hasattr(model, "config")
    ):
        raise CaptureError(
            f"{name} is no Hugging Face model with a generate method. Pass one with its head, as "
            "AutoModelForCausalLM gives. For a model of your own, use Surgery(model, entries=...)."
        )
    if model.training:
        raise CaptureError(f"{name} is in training mode. Call model.eval() first.")


def _described(model: Any, max_length: int, batch: int) -> Generation:
    import transformers

    own = type(model).generate is not transformers.GenerationMixin.generate
    known = (
        c.__name__ for c in type(model).__mro__ if c.__module__.startswith("transformers.models")
    )
    config = json.loads(json.dumps(model.config.to_dict(), default=str))
    config.pop("_name_or_path", None)  # It may be a folder of this machine.
    model_class = next(known, None) if own else None
    settings = _settings_of(model.generation_config)
    return Generation(max_length, batch, model.main_input_name, model_class, config, settings)


def _settings_of(generation_config: Any) -> dict[str, Any]:
    """As JSON, for a file. How to compile or batch the model does not concern its capture."""
    settings = generation_config.to_dict()
    for name in ("compile_config", "continuous_batching_config"):
        settings.pop(name, None)
    if isinstance(biases := settings.get("sequence_bias"), dict):
        settings["sequence_bias"] = list(biases.items())
    for name, value in settings.items():
        try:
            settings[name] = json.loads(json.dumps(value, default=_as_data))
        except (TypeError, AttributeError) as error:
            raise CaptureError(
                f"generation_config.{name} is {value!r:.60}, which a file cannot hold. Set it to "
                "None, and pass it to generate."
            ) from error
    return dict(settings)


def _as_data(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else value.tolist()


def _examples(
    model: Any, generation: Generation, only_attends: bool
) -> dict[str, tuple[Tensor, ...]]:
    config, batch = model.config, generation.batch
    length = min(
        _EXAMPLE_LENGTH if only_attends else _EXAMPLE_LENGTH_IN_ONE_CHUNK,
        longest_sequence(config, generation.max_length) // 2,
    )
    length |= not only_attends  # After whole chunks, the trace would hold for those alone.
    prompt = random_tokens(config, batch, length, seed=0)
    text = prompt, torch.ones_like(prompt)
    examples = {PREFILL: text, DECODE: (random_tokens(config, batch, 1, seed=1),)}
    if config.is_encoder_decoder:
        source = text if generation.input_name == "input_ids" else (_features(model, batch),)
        examples = {ENCODE: source, **examples}
    return {entry: tuple(t.to(model.device) for t in each) for entry, each in examples.items()}


def _features(model: Any, batch: int) -> Tensor:
    config = model.config
    if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")):
        raise CaptureError(
            f"The encoder of {type(model).__name__} takes {model.main_input_name}, and only tokens "
            f"or a spectrogram of a fixed size can be captured. Use entries= instead."
        )
    shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(model.dtype)


def _writing_its_cache(program: Program) -> Program:
    """The writes that an entry returns become the program's own, and what served neither goes."""
    graph_module = graphs.copy_graph_module(program.graph_module)
    graph, own = graph_module.graph, len(program.written)
    result, writes = program.calling.out_spec.unflatten(range(own, len(program.output_specs)))
    specs = list(program.output_specs)
    writes = {key: index for key, index in writes.items() if key.startswith(f"{CACHE}.")}
    for key, index in writes.items():
        specs[index] = OutputSpec(OutputKind.BUFFER_MUTATION, specs[index].arg, key)
    order = [*range(own), *writes.values(), result]
    output: Any = graph.output_node()
    output.args = (tuple(output.args[0][index] for index in order),)
    for node in reversed(graph.nodes):
        # A check of a size or a dtype keeps nothing alive: it goes with the value.
        checks = [user for user in node.users if nodes.is_metadata_check(user)]
        idle = node.op == "call_function" and len(checks) == len(node.users)
        if idle and not (nodes.has_effect(node) or nodes.is_metadata_check(node)):
            for each in (*checks, node):
                graph.erase_node(each)
    for node in graphs.placeholders(graph):
        if program.input_specs[node.name].target == ENCODED_LIKE:
            graph.erase_node(node)
    program = dataclasses.replace(
        program.with_graph(graph_module),
        output_specs=tuple(specs[index] for index in order),
        calling=dataclasses.replace(program.calling, out_spec=pytree.tree_structure(result)),
    )
    return dataclasses.replace(program, weights={**program.private_weights(), **program.constants})


@contextmanager
def _refusing_state_in_python(cached: Any) -> Iterator[None]:
    """A number or a tensor that a module sets on itself would be frozen by export."""
    modules = dict(cached.model_itself.named_modules())
    before = {path: dict(vars(module)) for path, module in modules.items()}
    yield
    for path, module in modules.items():
        for name, value in vars(module).items():
            old, is_number = before[path].get(name), isinstance(value, int | float)
            if (is_number and value != old) or (isinstance(value, Tensor) and value is not old):
                raise CaptureError(
                    f"{type(modules['']).__name__} changes {f'{path}.{name}'.lstrip('.')} as it "
                    "runs, and a capture would freeze that. Keep it in a buffer, and write it "
                    "with copy_."
                )
