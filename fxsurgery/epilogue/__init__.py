"""The epilogue compiler: one expression IR, its readers and its printers.

Only these names are public.
"""

from fxsurgery.epilogue.expression import Epilogue, EpilogueError, Generated
from fxsurgery.epilogue.inductor_reader import read_inductor
from fxsurgery.epilogue.printing import generate
from fxsurgery.epilogue.text import parse

__all__ = [
    "Epilogue",
    "EpilogueError",
    "Generated",
    "generate",
    "parse",
    "read_inductor",
]
