"""A recipe: a history as JSON. Reading one checks it, and neither imports nor runs anything."""

from __future__ import annotations

import copy
import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, get_args

from fxsurgery import passes
from fxsurgery.errors import RecipeError, SurgeryError, suggestion
from fxsurgery.export.files import write_whole
from fxsurgery.recipes.values import TAGS, tag_of
from fxsurgery.rewrite.match import counted
from fxsurgery.rewrite.rules import Accuracy

FORMAT = "fxsurgery recipe"
VERSION = 1
MAX_BYTES = 4 << 20
MAX_STEPS = 1000
MAX_DEPTH = 32

Record = dict[str, Any]

_TOO_DEEP = f"It nests deeper than {MAX_DEPTH} levels. Hand such a value in with rules= instead."
_LINE = 100


class Recipe:
    """Steps as plain data: ``s.recipe`` makes one, and ``other.replay`` applies it."""

    def __init__(self, steps: Iterable[Mapping[str, Any]] = ()) -> None:
        if isinstance(steps, str | bytes | Mapping) or not isinstance(steps, Iterable):
            raise RecipeError(
                f"Recipe takes a list of steps, not {steps!r:.80}. "
                "To read one, call Recipe.load(path) or Recipe.from_json(text)."
            )
        steps = list(steps)
        if len(steps) > MAX_STEPS:
            raise RecipeError(
                f"It has {len(steps)} steps, and the limit is {MAX_STEPS}. Split it in two."
            )
        for number, step in enumerate(steps):
            with blaming(f"Step {number}"):
                _check_json(step, MAX_DEPTH - 2)
                _check_step(step)
        self._steps: list[Any] = copy.deepcopy(steps)

    @property
    def steps(self) -> tuple[Record, ...]:
        """A copy of the steps, as the file spells them."""
        return tuple(copy.deepcopy(self._steps))

    @property
    def needs(self) -> tuple[str, ...]:
        """The names of the rules, functions and values that a replay must be handed."""
        return tuple(dict.fromkeys(name for step in self._steps for name in _needs(step)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._steps == other._steps

    def __repr__(self) -> str:
        steps = counted(len(self._steps), "step", "steps")
        titles = ", ".join(map(title, self._steps))
        return f"<Recipe of {steps}{titles and ': '}{titles}>"

    def to_json(self) -> str:
        text = _pretty({"format": FORMAT, "version": VERSION, "steps": self._steps}) + "\n"
        _check_size(len(text))
        return text

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the recipe. A failure leaves an old file whole."""
        return write_whole(path, self.to_json().encode())

    @classmethod
    def from_json(cls, text: str | bytes) -> Recipe:
        _check_size(len(text))
        document = _parse(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise RecipeError(
                f'This is not a recipe: it lacks "format": "{FORMAT}". '
                "Write one with s.recipe.save(path)."
            )
        version = document.get("version")
        if type(version) is int and version != VERSION:
            raise RecipeError(
                f'Its "version" is {_shown(version)}, and this release reads version {VERSION}. '
                "For a later one, upgrade fxsurgery."
            )
        _check_fields(document, "a recipe", {"format": _TEXT, "version": _COUNT, "steps": _LIST})
        return cls(document["steps"])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise RecipeError(
                f"Cannot read {os.fspath(path)!s:.200}: {error.strerror}. "
                "Pass the path of a file that s.recipe.save wrote."
            ) from error
        with blaming(os.fspath(path)):
            return cls.from_json(data)


def title(step: Record) -> str:
    if "passes" in step:
        return "+".join(map(title, step["passes"]))
    return next(step[kind] for kind in _KINDS if kind in step)


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Say where a failure happened."""
    try:
        yield
    except SurgeryError as error:
        raise RecipeError(f"{culprit}: {error}") from error


def _needs(step: Record) -> Iterator[str]:
    for part in step.get("passes", [step]):
        yield from (part[key] for key in ("own", "foreign", "function") if key in part)
        values = [*part.get("options", {}).values(), part.get("value")]
        yield from (value[tag] for tag, value in _tagged(values) if tag == "$given")


def _tagged(value: Any) -> Iterator[tuple[str, Record]]:
    """Each tagged value, with its tag, before those that it holds."""
    if (tag := tag_of(value)) is not None:
        yield tag, value
        value = value[tag] if tag in ("$tuple", "$dict") else None
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tagged(item)


# ------------------------------------------------------------------------------------- text


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise RecipeError(
            f"It is larger than {MAX_BYTES >> 20} MiB, the limit for a recipe. Check that it is "
            "one; hand large values in with rules= instead."
        )


def _parse(text: str | bytes) -> Any:
    try:
        return json.loads(
            text.removeprefix("\ufeff") if isinstance(text, str) else text,
            object_pairs_hook=_without_duplicates,
        )
    except json.JSONDecodeError as error:
        raise RecipeError(
            f"This is not valid JSON: line {error.lineno}, column {error.colno}: {error.msg}. "
            "JSON takes straight double quotes, and no comments or trailing commas."
        ) from error
    except UnicodeDecodeError as error:
        raise RecipeError("This is not UTF-8 text. If it is a recipe, save it as UTF-8.") from error
    except ValueError as error:
        raise RecipeError("It holds a number with too many digits. Shorten it.") from error
    except RecursionError:
        raise RecipeError(_TOO_DEEP) from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise RecipeError(f"The key {_shown(key)} stands twice in one object. Remove one.")
        found[key] = value
    return found


def _pretty(value: Any, indent: str = "", column: int = 0) -> str:
    """JSON with each value on one line where it fits."""
    flat = json.dumps(value)
    if column + len(flat) < _LINE or not isinstance(value, dict | list):
        return flat
    inner = indent + "  "
    if isinstance(value, dict):
        items = [(f"{inner}{json.dumps(key)}: ", item) for key, item in value.items()]
    else:
        items = [(inner, item) for item in value]
    body = ",\n".join(head + _pretty(item, inner, len(head)) for head, item in items)
    return f"{flat[0]}\n{body}\n{indent}{flat[-1]}"


def _shown(value: Any) -> str:
    if isinstance(value, dict | list) and value:
        return "an object" if isinstance(value, dict) else "a list"
    return f"{json.dumps(value):.80}"


# ----------------------------------------------------------------------------------- schema


class _Kind(NamedTuple):
    described: str
    fits: Callable[[Any], Any]


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


_ANY = _Kind("a value", lambda value: True)
_TEXT = _Kind("a string", lambda value: isinstance(value, str))
_NAME = _Kind("a name", _is_name)
_NAMES = _Kind("a list of names", lambda v: isinstance(v, list) and all(map(_is_name, v)))
_COUNT = _Kind("a whole number", lambda value: type(value) is int and value >= 0)
_FLAG = _Kind("true or false", lambda value: isinstance(value, bool))
_LIST = _Kind("a list", lambda value: isinstance(value, list))
_SOME = _Kind("a list that is not empty", lambda value: isinstance(value, list) and value)
_OBJECT = _Kind("an object", lambda value: isinstance(value, dict))
_ACCURACY = _Kind('"exact", "rounding" or "lossy"', lambda value: value in get_args(Accuracy))

_KINDS = ("pass", "own", "passes", "foreign", "edit")
_ENTRY = {"entry": _NAME}
_SCOPE = {**_ENTRY, "rules": _NAMES, "within": _NAME, "at": _SOME, "sites": _COUNT}
_RANK = {"index": _COUNT, "of": _COUNT}
# For each edit, its required fields and its optional ones.
_EDITS: dict[str, tuple[dict[str, _Kind], dict[str, _Kind]]] = {
    "replace": ({"nodes": _SOME, "function": _NAME}, {"accuracy": _ACCURACY}),
    "insert_after": ({"node": _OBJECT, "function": _NAME}, {"accuracy": _ACCURACY}),
    "bypass": ({"node": _OBJECT}, {"to": _OBJECT, "accuracy": _ACCURACY}),
    "set_argument": ({"node": _OBJECT, "name": _NAME, "value": _ANY}, {"accuracy": _ACCURACY}),
    "expose": ({"node": _OBJECT, "name": _TEXT}, {}),
}


def _check_json(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecipeError(_TOO_DEEP)
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise RecipeError("JSON has only strings for keys. Write them as strings.")
        for item in value.values() if isinstance(value, dict) else value:
            _check_json(item, levels - 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise RecipeError(f'JSON has no number {value}. Write {{"$float": "{value}"}}.')
    elif not isinstance(value, str | int | float | None):
        raise RecipeError(f"JSON has no {type(value).__name__}. Use lists, objects and scalars.")


def _check_fields(
    record: Any, what: str, required: Mapping[str, _Kind], optional: Mapping[str, _Kind] = {}
) -> None:
    if not isinstance(record, dict):
        raise RecipeError(f"Expected {what}, in braces, but found {_shown(record)}.")
    # JSON has no comments, so any object of the format may carry one as a field.
    fields = {**required, **optional, "comment": _ANY}
    for key, value in record.items():
        _check_known(key, fields, f"is no field of {what}")
        if not fields[key].fits(value):
            raise RecipeError(f'"{key}" must be {fields[key].described}, not {_shown(value)}.')
    for key, kind in required.items():
        if key not in record:
            raise RecipeError(f'"{key}" is missing from {what}. Add it, as {kind.described}.')


def _check_known(word: Any, known: Collection[str], complaint: str, advice: str = "") -> None:
    if not isinstance(word, str) or word not in known:
        near = suggestion(word[:80], known) if isinstance(word, str) else ""
        choices = f" Choose from: {', '.join(known)}." if known else " There are none."
        raise RecipeError(f"{_shown(word)} {complaint}.{near or choices}{advice}")


def _kind_of(record: Any, kinds: Collection[str]) -> str:
    present = [kind for kind in kinds if kind in record] if isinstance(record, dict) else []
    if len(present) != 1:
        found = ", ".join(map(_shown, record)) if isinstance(record, dict) else ""
        raise RecipeError(
            f"Expected an object with exactly one of {', '.join(map(_shown, kinds))}, as in "
            f'{{"pass": "cleanup"}}, but found {found or _shown(record):.200}.'
        )
    return present[0]


def _check_step(step: Any) -> None:
    kind = _kind_of(step, _KINDS)
    if kind == "edit":
        _check_edit(step)
    elif kind == "foreign":
        _check_fields(step, "a foreign pass", {kind: _NAME}, {"accuracy": _ACCURACY, **_ENTRY})
    elif kind == "passes":
        _check_fields(step, "a list of passes", {kind: _SOME}, _SCOPE)
        for part in step[kind]:
            _check_pass(part, {})
    else:
        _check_pass(step, _SCOPE)
    if "within" in step and "at" in step:
        raise RecipeError('It has both "within" and "at". Remove one.')
    for site in step.get("at", ()):
        _check_place(site, "a site", "rule", inner=_FLAG, entry=_NAME)


def _check_pass(part: Any, scope: Mapping[str, _Kind]) -> None:
    kind = _kind_of(part, ("pass", "own"))
    _check_fields(part, "a pass", {kind: _NAME}, {"options": _OBJECT, **scope})
    if kind == "pass":
        advice = ' A rule or pass of your own goes under "own".'
        _check_known(part[kind], passes.BUILTIN, "is no built-in pass", advice)
    for option, value in part.get("options", {}).items():
        if kind == "pass":
            known = passes.BUILTIN[part[kind]].options
            _check_known(option, known, f"is no option of {part[kind]}")
        _check_value(value)


def _check_edit(step: Record) -> None:
    _check_known(step["edit"], _EDITS, "is no edit")
    required, optional = _EDITS[step["edit"]]
    _check_fields(step, f"the edit {step['edit']}", {"edit": _NAME, **required}, optional | _ENTRY)
    for node in (*step.get("nodes", ()), *(step[key] for key in ("node", "to") if key in step)):
        _check_node(node)
    _check_value(step.get("value"))


def _check_node(node: Any) -> None:
    if isinstance(node, dict) and "input" in node:
        _check_fields(node, "an input", {"input": _NAME})
    else:
        _check_place(node, "a node", "op")


def _check_place(place: Any, what: str, key: str, **optional: _Kind) -> None:
    _check_fields(place, what, {key: _NAME, "module": _TEXT}, {**_RANK, **optional})
    if ("index" in place) != ("of" in place) or place.get("index", 0) >= place.get("of", 1):
        raise RecipeError(
            f'In {what}, "index" counts from 0 and stays below "of". Give both, or neither '
            "where the module has only one."
        )


def _check_value(value: Any) -> None:
    for tag, tagged in _tagged(value):
        _check_known(tag, TAGS, "is no kind of value")
        if tag == "$node":
            _check_node(tagged[tag])
        else:
            kind = {"$tuple": _LIST, "$dict": _OBJECT}.get(tag, _NAME)
            _check_fields(tagged, "a value", {tag: kind})
