"""Every GPU benchmark in turn: python -m benchmarks"""

import subprocess
import sys

PARTS = ("runtime", "operators", "structure", "epilogue", "models", "generation", "packed", "zoo")

failed = [part for part in PARTS if subprocess.call([sys.executable, "-m", f"benchmarks.{part}"])]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
