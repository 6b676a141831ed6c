import re

from fxsurgery import passes


def test_the_report_holds_history_diffs_and_numerics_and_needs_nothing_else(s, tmp_path):
    s.apply(passes.decompose_sdpa, within="layers.1")
    summary = s.verify().summary
    page = s.save(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "s.apply(passes.decompose_sdpa, within=&#39;layers.1&#39;)" in page
    assert 'class="box op removed" data-key="n:scaled_dot_product_attention_1"' in page
    assert 'class="box op added" data-key="n:softmax"' in page
    assert summary in page
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="(.*?)"', page)
    )
    assert "<script" not in page and "url(" not in page


def test_numerics_of_another_history_are_left_out(s, tmp_path):
    summary = s.verify().summary
    s.bypass("silu")
    s.expose("mul")
    page = s.save(tmp_path / "report.html").read_text(encoding="utf-8")
    assert summary not in page and "have not been verified" in page
