"""Sends the platform's workload to a tenth of a rank, again and again. Further flags go to the client.

A leak adds as much memory in each pass. What is loaded on first use adds to the first alone.
"""

import sys

from benchmarks.replay import replay
from benchmarks.stand_in import tenth_of_a_rank
from benchmarks.timing import arguments, save


def main():
    parser = arguments(__doc__, "repeats.json")
    parser.add_argument("--passes", type=int, default=3)
    (args, flags), passes = parser.parse_known_args(), []
    with tenth_of_a_rank() as server:
        for _ in range(args.passes):
            found, status = replay(server, flags)
            passes.append(found)
            save(args.output, {"passes": passes})
            if status:
                sys.exit(status)


if __name__ == "__main__":
    main()
