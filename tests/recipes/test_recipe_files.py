"""Recipes as people edit them, the limits, and a seeded fuzz of reading and replaying."""

import json
import random
import warnings
from pathlib import Path

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import Recipe, RecipeError
from fxsurgery.recipes.recipe import MAX_BYTES, MAX_DEPTH, MAX_STEPS

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "recipe-v1.json"
TEXT = FORMAT_1.read_text(encoding="utf-8")


def document(*steps, **fields):
    return json.dumps({"format": "fxsurgery recipe", "version": 1, "steps": steps, **fields})


def test_format_1_is_written_as_it_was(tmp_path):
    assert Recipe.load(FORMAT_1).save(tmp_path / "r.json").read_text(encoding="utf-8") == TEXT


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(TEXT), sort_keys=True, indent="\t").encode(),
        TEXT.replace("{", '{"comment": "für später",', 1).encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "reordered", "comment"],
)
def test_a_recipe_saved_another_way_reads_the_same(data, tmp_path):
    (tmp_path / "r.json").write_bytes(data)
    assert Recipe.load(tmp_path / "r.json") == Recipe.load(FORMAT_1)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


SITE = {"rule": "rope", "module": "layers.0"}
MISTAKES = [
    (document({"pass": "fuse_rop"}), "Step 0: .*no built-in pass. Did you mean 'fuse_rope'"),
    (document({"pas": "cleanup"}), 'exactly one of "pass", .* but found "pas"'),
    (document("cleanup"), r'as in \{"pass": "cleanup"\}'),
    (document({"pass": "cleanup", "witin": "a"}), "Did you mean 'within'"),
    (document({"pass": "cleanup", "options": {"limit": 1}}), "Did you mean 'fold_limit'"),
    (document({"pass": "cleanup", "rules": "drop_no_op"}), '"rules" must be a list of names'),
    (document({"pass": "cleanup", "within": "a", "at": [SITE]}), 'both "within" and "at"'),
    (document({"pass": "cleanup", "at": []}), '"at" must be a list that is not empty'),
    (document({"pass": "cleanup", "at": [{"rule": "rope"}]}), '"module" is missing from a site'),
    (document({"pass": "cleanup", "at": [{**SITE, "index": 2, "of": 2}]}), "counts from 0"),
    (document({"pass": "cleanup", "at": [{**SITE, "of": 2}]}), "Give both"),
    (document({"edit": "save", "path": "a.pt2"}), '"save" is no edit'),
    (document({"own": "a", "options": {"b": {"$import": "os"}}}), "is no kind of value"),
    (document({"own": "a", "options": {"b": float("nan")}}), r'Write \{"\$float": "nan"\}'),
    (document({"own": "a", "options": {"b": nested(MAX_DEPTH - 3)}}), "nests deeper than 32"),
    (document(*[{"pass": "cleanup"}] * (MAX_STEPS + 1)), "the limit is 1000"),
    (document(comment=" " * MAX_BYTES), "larger than 4 MiB"),
    (document(version=2), '"version" is 2.*upgrade fxsurgery'),
    (document(version=True), '"version" must be a whole number, not true'),
    (TEXT.replace('"version": 1', '"version": 1, "version": 1'), '"version" stands twice'),
    (TEXT.replace('"version": 1', '"version": 1,'), "not valid JSON: line 3, column 16"),
    (TEXT[: len(TEXT) // 2], "not valid JSON"),
    ("", "not valid JSON"),
    ('{"cells": []}', "not a recipe"),
    ("[" * 100_000, "nests deeper"),
    ("1" * 5000, "too many digits"),
    (b"PK\x03\x04\xff\xfe", "not UTF-8"),
]


@pytest.mark.parametrize(("data", "message"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_named(data, message, tmp_path):
    path = tmp_path / "r.json"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(RecipeError, match=rf"r\.json: .*{message}"):
        Recipe.load(path)


def test_the_limits_themselves_are_allowed():
    deepest = {"own": "a", "options": {"b": nested(MAX_DEPTH - 4)}}
    assert len(Recipe.from_json(document(*[deepest] * MAX_STEPS).ljust(MAX_BYTES)).steps) == 1000


def test_a_recipe_too_large_to_read_back_is_not_written(tmp_path):
    path = Recipe().save(tmp_path / "r.json")
    with pytest.raises(RecipeError, match="larger than 4 MiB"):
        Recipe([{"pass": "cleanup", "comment": " " * MAX_BYTES}]).save(path)
    assert Recipe.load(path) == Recipe()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(RecipeError, match=r"Cannot read .*r\.json: No such file"):
        Recipe.load(tmp_path / "r.json")


@pytest.mark.parametrize("given", ["r.json", FORMAT_1, {"pass": "cleanup"}])
def test_what_is_no_list_of_steps_is_refused(given):
    with pytest.raises(RecipeError, match=r"list of steps.*Recipe\.load"):
        Recipe(given)


def test_a_recipe_does_not_change_through_its_steps():
    steps = [{"pass": "cleanup"}]
    recipe = Recipe(steps)
    steps[0]["pass"] = recipe.steps[0]["pass"] = "other"
    assert recipe.steps == ({"pass": "cleanup"},)


def slots(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from slots(tree[key])


ODD = [None, True, -1, 0, 2, 1 << 70, 0.5, "", "*", "[", "\0", "\ud800", [], {}, [[]], [{}]]
ODD += [{tag: text} for tag in ("$op", "$torch", "$device", "$node") for text in ("a.b", "cpu")]


def mutated(text, rng):
    """The document with a few values dropped, moved, or replaced."""
    tree = json.loads(text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = list(slots(tree))
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        value = json.loads(json.dumps(rng.choice([other[other_key], rng.choice(ODD)])))
        how = rng.random()
        if how < 0.2:
            del holder[key]
        else:
            holder[str(other_key) if how < 0.4 and isinstance(holder, dict) else key] = value
    return json.dumps(tree).encode()


def garbled(text, rng):
    data = bytearray(text.encode())
    start = rng.randrange(len(data))
    data[start : start + rng.randrange(4)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


@pytest.mark.parametrize("spoil", [mutated, garbled])
def test_fuzzed_files_load_or_raise_our_error(spoil):
    rng, loaded = random.Random(0), 0
    for _ in range(1500):
        try:
            recipe = Recipe.from_json(spoil(TEXT, rng))
        except RecipeError as error:
            assert 0 < len(str(error).encode()) < 600
            continue
        loaded += 1
        again = Recipe.from_json(recipe.to_json())
        assert (again, again.needs, repr(again)) == (recipe, recipe.needs, repr(recipe))
    assert 50 < loaded < 1400


def test_fuzzed_recipes_replay_or_raise_our_error():
    s = fxs.Surgery(lambda x: torch.softmax(x.sin() * 1, 0).sin(), (torch.ones(2, 2),))
    s.set_argument("softmax", "dtype", torch.float32)
    s.bypass("sin_1", to=s.select("softmax").names[0])
    s.insert_after("x", torch.neg)
    s.expose("sin", "any\ttext")
    s.apply(fxs.passes.cleanup, at="mul")
    s.apply([fxs.passes.quantize_fp8, fxs.passes.replace_with_triton, fxs.passes.fuse_quant])
    texts = [document(step) for step in s.recipe.steps]
    rng, outcomes = random.Random(0), []
    while len(outcomes) < 250:
        scratch = fxs.Surgery(s.original)
        try:
            recipe = Recipe.from_json(mutated(rng.choice(texts), rng))
        except RecipeError:
            continue
        try:
            with warnings.catch_warnings(action="ignore", category=fxs.SurgeryWarning):
                outcomes.append(len(scratch.replay(recipe, rules=[torch.neg])) == len(recipe.steps))
        except RecipeError:
            outcomes.append(None)
            assert scratch.steps == ()
    assert set(outcomes) == {True, None}
