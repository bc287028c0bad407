"""The program that runs math-verify for the scorer `math`. It imports nothing of torchft.

It reads lines of JSON, each a reply and the right answer, and writes `true` or `false` for each. A reply such
as 9^{9^{9^9}} would keep SymPy busy for ever. math-verify's own limits use SIGALRM, which works only on the
main thread, takes a program's own alarm away, and runs out sooner on a busy machine. So they are off, and the
kernel ends this process when one comparison has had its share of processor time.
"""

import json
import logging
import re
import signal
import sys


def is_equal(reply: str, answer: str) -> bool:
    """Return whether math-verify finds the answer's value in the reply."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    def read(text: str) -> list[object]:
        # Only the best candidate: where a box cannot be parsed, no number from elsewhere may stand in.
        targets = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
        return list(parse(text, targets, extraction_mode="first_match", parsing_timeout=None))

    # Decimals are rounded before they are compared, which must leave all the digits of the answer.
    decimals = max([6, *map(len, re.findall(r"\.(\d+)", answer))])
    return bool(verify(read(answer), read(reply), float_rounding=decimals, timeout_seconds=None))


def main(seconds: float) -> None:
    """Answer each line of standard input, with a limit of `seconds` of processor time for each."""
    # A scheduler signals every process of a job. Stopping is the trainer's decision, and closes our input.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, signal.SIG_IGN)
    for number in signal.SIGPROF, signal.SIGPIPE:
        signal.signal(number, signal.SIG_DFL)
    logging.disable()  # math-verify warns that its limits are off
    results = sys.stdout
    sys.stdout = sys.stderr  # so that nothing that a library prints passes for a result
    is_equal("$1$", "$1$")  # the imports do not count toward the first limit
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(is_equal(*json.loads(line))), file=results, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
