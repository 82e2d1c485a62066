"""Where a step's tokens lie for the recurrent layers. Worked out once on the host, and shared by all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_graft.kernels.upload import Upload

CHUNK = 64  # tokens


class Run(NamedTuple):
    """A sequence's consecutive rows. Its state is read from `slot` and written back there."""

    tokens: int
    slot: int
    snapshots: Sequence[tuple[int, int]] = ()  # (tokens so far, slot), in order; ignored for a single token


class Recurrence:
    """Runs of one token come first and advance together. Longer ones are cut into chunks, anew after each snapshot."""

    def __init__(self, runs: Sequence[Run], conv_width: int, upload: Upload) -> None:
        self.singles = sum(run.tokens == 1 for run in runs)
        long, history = runs[self.singles :], conv_width - 1
        assert all(run.tokens > 1 for run in long)
        self.first_slots: dict[int, int] = {}  # by the chunk that starts a run
        if not long:
            (self.single_slots,) = upload([run.slot for run in runs])
            return

        # The convolution sees each run behind its history. `padded` picks that order from histories + tokens.
        padded, saves, row = [], [], 0
        rows: list[tuple[int, int, int]] = []
        for number, run in enumerate(long):
            padded += [number * history + np.arange(history), len(long) * history + row + np.arange(run.tokens)]
            self.first_slots[len(rows)], done = run.slot, 0
            for end, slot in [*run.snapshots, (run.tokens, run.slot)]:
                for start in range(done, end, CHUNK):
                    rows.append((row + start, min(CHUNK, end - start), number * history))
                saves.append((len(rows) - 1, slot, row + number * history + end))
                done = end
            row += run.tokens

        first_row, filled, shift = np.array(rows).T[..., None]
        live = np.arange(CHUNK) < filled
        token_rows = first_row + np.arange(CHUNK) * live
        self.saved_chunks, saved_slots, history_rows = np.array(saves).T
        self.chunks = len(rows)
        (
            self.single_slots, self.run_slots, self.padded_rows, self.token_rows, self.conv_rows, self.live,
            self.out_rows, self.save_from, self.save_to, self.history_rows,
        ) = upload(
            [run.slot for run in runs[: self.singles]], [run.slot for run in long], np.concatenate(padded), token_rows,
            token_rows + shift, live, np.flatnonzero(live), self.saved_chunks, saved_slots,
            history_rows[:, None] + np.arange(history),
        )  # fmt: skip
