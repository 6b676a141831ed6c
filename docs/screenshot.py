"""Take the README's picture: the workbench on SmolLM2, in real JupyterLab.

python -m docs.screenshot    # needs the dev extra, Chromium, and the model's download
"""

from __future__ import annotations

import tempfile
from pathlib import Path

from tests.view import lab

CELL = """
import torch, transformers
import fxsurgery as fxs
from fxsurgery import passes

model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
s = fxs.Surgery(model.eval(), (torch.arange(32).unsqueeze(0),))
for step in (passes.simplify_attention, passes.fuse_rope, passes.merge_linears):
    s.apply(step)
s
"""


def pose(bench: lab.Bench) -> None:
    bench.root.evaluate("element => element.style.height = '940px'")
    bench.choose("replace_with_triton").toggle("g:model.layers.0").press("Fit")
    bench(".fxs-count").filter(has_text="…").first.wait_for(state="detached", timeout=300_000)
    bench.root.page.mouse.move(0, 0)
    bench.root.page.wait_for_timeout(400)  # The camera glides.
    bench.root.evaluate("element => element.ownerDocument.activeElement.blur()")


def main() -> None:
    picture = Path(__file__).parent / "images" / "workbench.png"
    with (
        tempfile.TemporaryDirectory() as folder,
        lab.server(Path(folder)) as address,
        lab.chromium() as browser,
    ):
        notebook = lab.Notebook(browser, address, width=1500, height=1150, scale=1.5)
        bench = notebook.show(CELL)
        pose(bench)
        bench.root.screenshot(path=picture)
    print(picture)


if __name__ == "__main__":
    main()
