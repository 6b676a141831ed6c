"""Every GPU benchmark in turn: python -m benchmarks"""

import subprocess
import sys

PARTS = ("operators", "epilogue", "models")

failed = [
    part for part in PARTS if subprocess.run([sys.executable, "-m", f"benchmarks.{part}"]).returncode
]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
