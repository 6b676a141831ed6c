"""Try the pass library on a program, and keep what verifies and costs no time."""

from fxsurgery.optimize.result import Decision, Optimization
from fxsurgery.optimize.search import optimize

__all__ = ["Decision", "Optimization", "optimize"]
