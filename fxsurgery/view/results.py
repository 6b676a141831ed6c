"""What ``verify`` and ``profile`` found, cut to fit a side panel."""

from __future__ import annotations

from typing import Any

from fxsurgery.measure.display import figure
from fxsurgery.measure.profile import Profile
from fxsurgery.measure.report import Report
from fxsurgery.surgery import Surgery
from fxsurgery.view.overlays import is_applied

_FAILURES_SHOWN = 40
_ROWS_SHOWN = 6


def summaries(s: Surgery) -> dict[str, Any]:
    return {
        "error": None if s.last_report is None else _verified(s, s.last_report),
        "time": None if s.last_profile is None else _profiled(s, s.last_profile),
    }


def _verified(s: Surgery, report: Report) -> dict[str, Any]:
    steps = []
    for index, step in enumerate(report.steps):
        own = [verdict for verdict in report.verdicts if verdict.step == index]
        passed = sum(verdict.ok is True for verdict in own)
        worst = max((verdict.error for verdict in own if verdict.error is not None), default=None)
        steps.append([step.name, f"{passed} of {len(own)}, {figure(worst)}"])
    sections = {"Passed, worst error": steps}
    for output in report.outputs[:1]:
        facts = {
            "Of": output.name,
            "Relative L2": figure(output.relative_l2),
            "Noise floor": figure(output.noise_floor),
            "Max": figure(output.max_abs),
            "SQNR": f"{output.sqnr_db:.1f} dB",
            "Top-1": figure(output.top1, ".1%"),
        }
        sections["End to end"] = [[k, v] for k, v in facts.items() if v != "-"]
    ran = report.implementations.items()
    sections["What ran"] = [[name.removeprefix("fxsurgery::"), which] for name, which in ran]
    return {
        "headline": report.summary,
        "tone": "bad" if not report.ok else "plain" if report.unchecked else "good",
        "stale": report.steps != s.steps,
        "failures": [
            {
                "index": report.verdicts.index(verdict),
                "title": f"{verdict.step_name} {verdict.status}",
                "reason": verdict.reason,
                "place": verdict.module or str(verdict.site or "the step as a whole"),
                "located": verdict.site is not None and is_applied(report, verdict, s.steps),
            }
            for verdict in (*report.failures, *report.unchecked)[:_FAILURES_SHOWN]
        ],
        "sections": _sections(sections),
        "notes": [
            *report.notes,
            *([str(report.first_nonfinite)] if report.first_nonfinite else []),
        ],
    }


def _profiled(s: Surgery, profile: Profile) -> dict[str, Any]:
    longest = max(each.time.median for each in profile.programs)
    shown = profile.of(s.program) or profile.programs[-1]
    total = sum(shown.node_ms.values()) or 1.0
    operators = [
        [name.removeprefix("fxsurgery."), f"{ms:.3g} ms, {ms / total:.0%}"]
        for name, ms in list(shown.operator_ms.items())[:_ROWS_SHOWN]
    ]
    call = [["Peak memory", f"{shown.peak_bytes / 2**20:,.1f} MiB"]]
    call.append(["Kernels", figure(shown.kernels, "d")])
    return {
        "headline": profile.summary,
        "tone": "bad"
        if profile.programs[-1].time.slower_than(profile.programs[0].time)
        else "plain",
        "stale": profile.of(s.program) is None,
        "bars": [
            {
                "label": each.name,
                "text": str(each.time),
                "share": each.time.median / longest,
                "note": "This step made it slower." if index - 1 in profile.slower else "",
            }
            for index, each in enumerate(profile.programs)
        ],
        "sections": _sections({"By operator": operators, "One call": call}),
        "notes": profile._remarks(),
    }


def _sections(sections: dict[str, list[list[str]]]) -> list[dict[str, Any]]:
    return [{"title": title, "facts": facts} for title, facts in sections.items() if facts]
