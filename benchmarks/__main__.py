"""Every GPU benchmark in turn: python -m benchmarks"""

import subprocess
import sys

PARTS = ("runtime", "operators", "structure", "convolutions", "epilogue", "epilogue --random")
PARTS += ("models", "generation", "packed", "zoo")

failed = [p for p in PARTS if subprocess.call([sys.executable, "-m", *f"benchmarks.{p}".split()])]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
