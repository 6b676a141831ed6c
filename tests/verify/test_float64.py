import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery.verify import float64


def in_float64(function, *inputs):
    program = fxs.Surgery(function, inputs).program
    runner = float64.Float64(torch.device("cpu"))
    (result,) = runner.run(program.graph_module, program.flat_inputs())
    assert not runner.narrow
    return result


def test_casts_and_default_dtypes_do_not_round():
    def model(x):
        steps = torch.arange(8) / 7 + torch.arange(8) * 0.1 + torch.full((8,), 0.3)
        return (x.float().sin().half() + steps.to(x.dtype)).type_as(x)

    x, steps = torch.randn(8).bfloat16(), torch.arange(8.0).double()
    expected = x.double().sin() + (steps / 7 + steps * 0.1 + 0.3)
    torch.testing.assert_close(in_float64(model, x), expected, rtol=1e-15, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_defaults_stay_those_of_the_models_dtype(dtype):
    x = (torch.randn(4, 8) * 2e-4).to(dtype)
    for model in (lambda x: F.rms_norm(x, (8,)), lambda x: (x / 0).nan_to_num()):
        torch.testing.assert_close(in_float64(model, x), model(x).double(), rtol=0.01, atol=0)


def test_quantisation_is_kept_and_overflow_is_not_hidden():
    x = torch.tensor([0.3, 448.0, 464.0, 470.0])
    result = in_float64(lambda x: x.to(torch.float8_e4m3fn).float(), x)
    assert result[:3].tolist() == [0.3125, 448.0, 448.0] and result[3].isnan()


def test_two_spellings_break_a_tie_alike():
    x = (torch.arange(100) + 0.5) * 49
    assert not torch.equal((x.double() / 49).round(), (x.double() * (1 / 49)).round())
    divided = in_float64(lambda x: (x / 49).round(), x)
    assert torch.equal(divided, in_float64(lambda x: (x * (1 / 49)).round(), x))


def test_a_bitcast_sees_the_models_dtype():
    x = torch.randn(4).bfloat16()
    assert torch.equal(
        in_float64(lambda x: x.abs().view(torch.int16), x), x.abs().view(torch.int16)
    )


def test_scaled_mm():
    a, b = (torch.randn(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.tensor(0.3)

    def model(a, b, scale):
        return torch._scaled_mm(a, b.t(), scale, scale, out_dtype=torch.bfloat16)

    expected = a.double() @ b.double().t() * scale.double() ** 2
    torch.testing.assert_close(in_float64(model, a, b, scale), expected, rtol=1e-14, atol=0)


@pytest.mark.parametrize("custom", [False, True])
def test_large_attention_is_computed_in_pieces(custom, monkeypatch):
    def model(q, k, v, mask):
        if custom:
            return fxs.ops.attention(q, k, v, mask)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q, k, v = torch.randn(3, 4, 5, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 8)
    mask = torch.randn(1, 4, 5, 7)
    monkeypatch.setattr(float64, "_MOST_SCORES", 1)
    expected = F.scaled_dot_product_attention(
        *(x.double() for x in (q, k, v, mask)), enable_gqa=True
    )
    torch.testing.assert_close(in_float64(model, q, k, v, mask), expected, rtol=0, atol=1e-14)
