"""The prompt box of a program that generates."""

import pytest

import fxsurgery as fxs
from tests.generation.support import captured, negated_head, number_tokenizer
from tests.view.support import Page, codec


def card(page):
    return page.results["prompt"]


def test_it_shows_both_texts_and_the_first_token_that_differs():
    model, s = captured()
    tokenizer = number_tokenizer()
    page = Page(s, {"words": tokenizer})
    assert "texts" not in card(page)
    s.apply(fxs.passes.fuse_decode)
    page.send("prompt", text="5 6 7")
    expected = model.generate(**tokenizer("5 6 7", return_tensors="pt"), max_new_tokens=29)[0, 3:]
    assert card(page)["headline"] == f"The same {len(expected)} tokens"
    assert [each["before"] for each in card(page)["texts"]] == [tokenizer.decode(expected)] * 2

    s.jump(0)
    negated_head(s)
    assert card(page.send("dismiss"))["stale"]
    original, current = card(page.send("prompt", text="5 6 7"))["texts"]
    assert card(page)["headline"] == "New token 2 is the first that differs"
    assert original["before"] == current["before"] == str(int(expected[0]))
    assert f" {int(expected[1])}" == original["marked"] != current["marked"]


@pytest.mark.parametrize(
    ("names", "text", "says"),
    [
        ("", "5", "no tokenizer"),
        ("a b", "5", "several"),
        ("a", " ", "empty"),
        ("a", "5 " * 40, "max_length=32"),
    ],
)
def test_what_cannot_be_generated_says_why(names, text, says):
    page = Page(captured()[1], {name: number_tokenizer() for name in names.split()})
    assert says in str(page.send("prompt", text=text).status)


def test_other_programs_have_none():
    assert "prompt" not in Page(codec()).results["order"]
