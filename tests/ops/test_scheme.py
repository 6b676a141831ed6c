import pytest

from fxsurgery.ops import OperandError, QuantScheme


@pytest.mark.parametrize(
    ("scheme", "text"),
    [
        (QuantScheme(), "fp8_e4m3,token"),
        (QuantScheme(divisor=448), "fp8_e4m3,token"),
        (QuantScheme("int8", "static", zero_point=-4), "int8,static,zero_point=-4"),
        (
            QuantScheme("int8_symmetric", "static", reciprocal=True),
            "int8_symmetric,static,reciprocal",
        ),
        (
            QuantScheme("int8", "group128", scale_floor=1, amax_floor=1e-8, divisor=127.5),
            "int8,group128,amax_floor=1e-08,divisor=127.5,scale_floor=1.0",
        ),
        (
            QuantScheme(scaling="tensor", narrow_quotient=True, narrow_scale=True),
            "fp8_e4m3,tensor,narrow_scale,narrow_quotient",
        ),
    ],
)
def test_the_text_that_saved_programs_hold(scheme, text):
    assert str(scheme) == text
    assert QuantScheme.parse(text) == scheme


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("int8", "not a quantisation scheme"),
        ("int8,token,zero_point=3", "static int8"),
        ("int8,static,zero_point=128", "static int8"),
        ("int8,static,zero_point=0.5", "static int8"),
        ("fp4,token", "codes is 'fp4'"),
        ("int8,row", "scaling is 'row'"),
        ("int8,token,floor=1", "Cannot read 'floor=1'"),
        ("int8,token,reciprocal,reciprocal", "give once"),
        ("int8,token,divisor=big", "not a number"),
        ("int8,token,divisor=0", "divisor is 0"),
        ("int8,token,amax_floor=nan", "finite"),
        ("int8,static,amax_floor=1", "given, not computed"),
    ],
)
def test_bad_text_is_an_error_that_names_the_cause(text, cause):
    with pytest.raises(OperandError, match=cause):
        QuantScheme.parse(text)
