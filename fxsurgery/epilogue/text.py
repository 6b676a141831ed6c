"""Read an epilogue's text form. It comes from files, so it is parsed and never evaluated.

v1; t0 = add(acc, row0); t1 = gelu(t0); t2 = add(t1, tile1); return bf16 t2
"""

from __future__ import annotations

import functools
import re

from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import ACCUMULATORS, DTYPES, KINDS, Epilogue, EpilogueError

MOST_CHARACTERS = 16_384
_STEP = re.compile(r"(t\d{1,4}) *= *(\w{1,32})\((.*)\)", re.ASCII)
_INPUT = re.compile(rf"({'|'.join(KINDS)})(0|[1-9]\d?)", re.ASCII)
_NUMBER = re.compile(r"-?(\d{1,32}(\.\d{0,32})?(e[-+]?\d{1,3})?|inf)|nan", re.ASCII)


def parse(text: str) -> Epilogue:
    """The epilogue that ``text`` spells. Raises ``EpilogueError`` if it spells none."""
    if not isinstance(text, str):
        raise EpilogueError(f"An epilogue's text is a str, not {type(text).__name__}.")
    if len(text) > MOST_CHARACTERS:
        raise EpilogueError(f"An epilogue's text may have at most {MOST_CHARACTERS} characters.")
    return _parse(text)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Epilogue:
    version, *statements = (part.strip() for part in text.split(";"))
    if version != "v1":
        if re.fullmatch(r"v[1-9]\d{0,3}", version, re.ASCII):
            raise EpilogueError(
                f"This epilogue is of version {version}, and this release reads v1. "
                "Upgrade fxsurgery."
            )
        raise EpilogueError(f"An epilogue starts with 'v1;', not with {version[:20]!r}.")
    if not statements or not statements[-1].startswith("return "):
        raise EpilogueError("An epilogue ends with its outputs, such as 'return bf16 t0'.")

    builder = Builder()
    values: dict[str, Term] = dict(zip(ACCUMULATORS, builder.accumulators, strict=True))

    def read(word: str) -> Term:
        word = word.strip()
        if word in values:
            return values[word]
        if found := _INPUT.fullmatch(word):
            return builder.input(word, found[1])  # type: ignore[arg-type]
        if _NUMBER.fullmatch(word):
            return float(word)
        raise EpilogueError(f"{word[:40]!r} is no number, input or earlier value of the epilogue.")

    for statement in statements[:-1]:
        step = _STEP.fullmatch(statement)
        if step is None:
            raise EpilogueError(f"{statement[:60]!r} is no step such as 't0 = add(acc, row0)'.")
        if step[1] in values:
            raise EpilogueError(f"The epilogue defines {step[1]} twice.")
        values[step[1]] = builder.apply(step[2], *map(read, step[3].split(",")))

    outputs = []
    for index, output in enumerate(statements[-1].removeprefix("return ").split(",")):
        dtype, _, value = output.strip().partition(" ")
        if dtype not in DTYPES:
            raise EpilogueError(
                f"The output {output.strip()[:40]!r} must start with one of {', '.join(DTYPES)}."
            )
        outputs.append((read(value), DTYPES[dtype], f"out{index}"))
    epilogue = builder.finish(outputs)
    # The numbers say which tensor is which, so they cannot be changed behind the writer's back.
    for each in epilogue.inputs:
        if each.name != each.buffer:
            raise EpilogueError(
                f"Number the inputs from 0 as the outputs first need them: "
                f"{each.buffer} should be {each.name}."
            )
    return epilogue
