"""Run by `latex.py`: reads a pair of expressions a line, and prints whether they are equal."""

import faulthandler
import json
import logging
import sys

from math_verify import LatexExtractionConfig, parse, verify

SECONDS_ORPHANED = 30


def equal(first: str, second: str) -> bool:
    one, other = (parse(f"${text}$", [LatexExtractionConfig()], parsing_timeout=None) for text in (first, second))
    if "=" in first and "=" in second:  # one way round, it compares only right-hand sides
        return verify(one, other, timeout_seconds=None) and verify(other, one, timeout_seconds=None)
    return verify(one, other, timeout_seconds=None) or verify(other, one, timeout_seconds=None)


def main() -> None:
    logging.disable(logging.WARNING)
    equal(r"\frac{x}{2}+\sqrt{2}", "1")  # loads the parser before the clock starts
    print("ready", flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(SECONDS_ORPHANED, exit=True)  # in case the parent was killed meanwhile
        try:
            verdict: bool | str = bool(equal(*json.loads(line)))
        except Exception as error:
            verdict = repr(error)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
