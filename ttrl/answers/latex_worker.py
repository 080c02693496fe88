"""Run by `latex.py`: a request a line. One expression gets its fingerprint, and two get math-verify's verdict."""

import faulthandler
import json
import logging
import sys
import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

SECONDS_ORPHANED = 30
DIGITS = 50

# Units are taken off before an expression gets here. Left on, this setting also takes the s off 2s.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))


@lru_cache(maxsize=4096)
def parsed(text: str) -> list[Any]:
    return parse(f"${text}$", [_LATEX], fallback_mode="no_fallback", parsing_timeout=None)


def equal(first: str, second: str) -> bool:
    one, other = parsed(first), parsed(second)
    if "=" in first and "=" in second:  # one way round, it compares only right-hand sides
        return verify(one, other, timeout_seconds=None) and verify(other, one, timeout_seconds=None)
    return verify(one, other, timeout_seconds=None) or verify(other, one, timeout_seconds=None)


def value_at(expression: Any, point: int = 0) -> Any:
    """A real number, with each unknown set to a value that its name and `point` fix."""
    unknowns = expression.atoms(AppliedUndef) | expression.free_symbols
    values = {name: sympy.Rational(zlib.crc32(f"{name}{point}".lower().encode()), 2**32) + 1 for name in unknowns}
    value = expression.doit().xreplace(values).evalf(DIGITS)
    if value.is_infinite:
        return value
    # What cancels to nothing is left as a number without precision.
    real, imaginary = (part if part.is_comparable or not part.is_Number else 0 for part in value.as_real_imag())
    return sympy.Float(real + imaginary * sympy.EulerGamma.evalf(DIGITS), DIGITS)


def values_in(answer: Any) -> list[Any]:
    """The finite values that an answer gives: 3 for x=3, and 1 and 2 for both (1, 2) and 1<x<2."""
    if isinstance(answer, sympy.MatrixBase):
        parts = list(answer)
    elif isinstance(answer, Relational):
        given = [side for name, side in (answer.args, answer.args[::-1]) if name.is_Symbol or name.is_Function]
        parts = given[:1] or [answer.lhs - answer.rhs]
    elif isinstance(answer, sympy.Expr):
        return [value] if (value := value_at(answer)).is_finite else []
    else:
        parts = answer.args
    return [value for part in parts for value in values_in(part)]


def fingerprint(text: str) -> dict[str, Any]:
    """Numbers that equal expressions share. Each of `views` is one way to see the expression."""
    if not parsed(text):
        return {"exact": True, "views": {}}
    answer, views = parsed(text)[0], {}
    try:
        if isinstance(answer, Relational) and isinstance(answer.rhs, sympy.Expr):
            difference = answer.lhs - answer.rhs  # a ratio of two points is the same for every multiple of it
            views["relation"] = [value_at(difference) / value_at(difference, 1)]
        if not views or any(side.is_Symbol or isinstance(side, AppliedUndef) for side in answer.args):
            views["values"] = sorted(values_in(answer))
    except (TypeError, ValueError, AttributeError, ArithmeticError):
        views = {"no number": []}  # these are all left to math-verify
    texts = {name: list(dict.fromkeys(map(str, values))) for name, values in views.items()}
    return {"exact": not answer.atoms(sympy.Float), "views": texts}


def main() -> None:
    logging.disable(logging.WARNING)
    equal(r"\frac{x}{2}+\sqrt{2}", "1")  # loads the parser before the clock starts
    print("ready", flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(SECONDS_ORPHANED, exit=True)  # in case the parent was killed meanwhile
        try:
            texts = json.loads(line)
            reply: object = fingerprint(*texts) if len(texts) == 1 else bool(equal(*texts))
        except Exception as error:
            reply = repr(error)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
