import contextlib
import random

import pytest
import torch

from fxsurgery import ops
from fxsurgery.epilogue import EpilogueError, generate, parse
from fxsurgery.epilogue.expression import DTYPES
from fxsurgery.epilogue.reference import evaluate
from tests.epilogue.support import GELU_RESIDUAL, SWIGLU, operands, random_epilogue

TEXT = GELU_RESIDUAL.format("bf16")


def test_the_first_version_keeps_its_meaning():
    text = (
        "v1; t0 = mul(acc, column0); t1 = gt(t0, row1); t2 = to_bf16(acc2); "
        "t3 = where(t1, t2, -inf); t4 = clamp(t3, scalar2, 300.0); return f32 t4, bool t1"
    )
    epilogue = parse(text)
    assert str(epilogue) == text and epilogue.gated
    accumulators = [torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[257.0, 5.0, 999.0]])]
    inputs = [torch.tensor([[2.0]]), torch.tensor([1.0, 4.0, 5.0]), torch.tensor(-7.0)]
    numbers, truths = evaluate(epilogue, accumulators, inputs)
    assert (numbers.tolist(), truths.tolist()) == ([[256, -7, 300]], [[True, False, True]])


def test_the_text_is_canonical():
    loose = (
        "v1;t7=exp(acc); t9 = sin(acc) ;t3=exp( acc ); t1=add(1,2); t4=mul(t7,t3);t5=add(t4,t1);"
    )
    assert str(parse(loose + "return f32 t5")) == (
        "v1; t0 = exp(acc); t1 = mul(t0, t0); t2 = add(t1, 3.0); return f32 t2"
    )


def test_random_expressions_survive_their_text():
    for seed in range(200):
        epilogue = random_epilogue(random.Random(seed), tuple(DTYPES.values()), seed % 2 == 0)
        again = parse(str(epilogue))
        assert again == epilogue and str(again) == str(epilogue)


def chain(length, operation="tanh({})"):
    steps = (f"t{i} = {operation.format(f't{i - 1}' if i else 'acc', i)}" for i in range(length))
    return "; ".join(["v1", *steps, f"return f32 t{length - 1}"])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "starts with 'v1;'"),
        (None, "is a str"),
        ("v2; anything", "Upgrade fxsurgery"),
        ("v1; t0 = relu(acc)", "ends with its outputs"),
        ("v1; t0 = rellu(acc); return f32 t0", "Did you mean 'relu'"),
        ("v1; t0 = relu(__import__('os')); return f32 t0", "is no number, input or earlier value"),
        ("v1; t0 = relu(t0); return f32 t0", "is no number, input or earlier value"),
        ("v1; t0 = relu(acc); t0 = relu(acc); return f32 t0", "twice"),
        ("v1; t0 = add(acc); return f32 t0", r"takes \(number, number\)"),
        ("v1; t0 = not(acc); return bool t0", r"takes \(truth\)"),
        ("v1; t0 = add(acc, row1); return f32 t0", "row1 should be row0"),
        ("v1; t0 = relu(row0); return f32 t0", "does not depend on the product"),
        ("v1; return bool acc", "must be bool if"),
        ("v1; return f64 acc", "must start with one of"),
        ("v1; return " + ", ".join(["f32 acc"] * 5), "at most 4 outputs"),
        (chain(9, "add({}, row{})"), "at most 8 inputs"),
        (chain(65), "at most 64 operations deep"),
        (chain(5000), "at most 16384 characters"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_text_is_refused_with_its_cause(text, reason):
    with pytest.raises(EpilogueError, match=reason):
        parse(text)


def test_damaged_texts_raise_nothing_else_and_print_as_python():
    rng = random.Random(0)
    texts = [str(random_epilogue(rng, tuple(DTYPES.values()), True, size=3)) for _ in range(20)]
    words = ["1e999", "nan", "-inf", "1e-320", "9" * 50, "٣", "\n", "\0", "acc", "t0", "t1", "row0"]
    words += ["1.0", "gt", "where", "and", "pow", "to_bf16", "bool", "", ",", ";", "(", ")", "="]
    accepted = 0
    for _ in range(4000):
        pieces = rng.choice(texts).replace("(", " ( ").replace(")", " ) ").replace(",", " , ")
        pieces = pieces.split(" ")
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice(words)
        with contextlib.suppress(EpilogueError):
            epilogue = parse(" ".join(pieces).replace(" ( ", "("))
            assert str(parse(str(epilogue))) == str(epilogue)
            for backend in ("triton", "cutedsl"):
                compile(generate(epilogue, backend).source, "generated", "exec")
            accepted += 1
    assert accepted > 50


def test_the_triton_source_reads_as_the_expression():
    assert generate(TEXT).source.endswith(
        "def epilogue(acc, row0, tile1):\n"
        "    t0 = acc + row0\n"
        "    t1 = gelu(t0)\n"
        "    t2 = t1 + tile1\n"
        "    D = t2  # stored as torch.bfloat16\n"
        "    return (D,)\n"
    )


def test_the_operator_passes_pytorchs_checks():
    given = operands(parse(TEXT), (2, 3), 8, 16, torch.bfloat16, "cpu")
    checks = torch.library.opcheck(ops.linear_epilogue.overload, (*given, TEXT))
    assert set(checks.values()) == {"SUCCESS"}


def test_unfit_operands_are_named():
    x, weight, (bias, tile) = operands(parse(TEXT), (2, 3), 8, 16, torch.bfloat16, "cpu")
    assert ops.linear_epilogue.unfit(x, weight, [bias, tile], TEXT) is None
    for reason, arguments in {
        "not both": (x.half(), weight, [bias, tile], TEXT),
        "not [N, K]": (x, weight.t(), [bias, tile], TEXT),
        "reads 2 tensors": (x, weight, [bias], TEXT),
        "row0 has shape [2, 3, 8]": (x, weight, [tile, tile], TEXT),
        "tile1 is torch.int32": (x, weight, [bias, tile.int()], TEXT),
        "7 wide": (x, weight[:7], [], SWIGLU.format("f32")),
        "different devices": (x, weight, [bias.to("meta"), tile], TEXT),
        "backend is 'cublas'": (x, weight, [bias, tile], TEXT, "cublas"),
        "starts with 'v1;'": (x, weight, [], "relu(acc)"),
    }.items():
        assert reason in ops.linear_epilogue.unfit(*arguments)
