"""The order of a stream: a function of the seed, the step and the layout, so a resume needs no saved position.

A pass shuffles the episodes, takes them a group at a time, and shuffles the group's short runs of samples. Each lane
(one worker of one rank) gets an equal stretch of that sequence. It loads a block of it at a time, and serves the block
in shuffled order. So reads are mostly sequential, and a lane touches few episodes at once.
"""

import numpy as np

from lerobot_like import seeding
from lerobot_like.datasets.memo import Memo
from lerobot_like.errors import InputError

EPISODES_IN_A_GROUP = 32
_RUN = 16  # Samples.


class StreamOrder:
    """Samples are numbered through the episodes, which have `counts` of them. Workers serve the steps in turn."""

    def __init__(
        self, counts: np.ndarray, batch_size: int, seed: int, world_size: int, n_workers: int, buffer_size: int
    ) -> None:
        self._counts, self._seed, self._world_size, self._n_workers = counts, seed, world_size, n_workers
        self._firsts, self._share = np.cumsum(counts) - counts, batch_size // world_size
        # What is left over, less than a batch for each worker, is other samples in each pass.
        self._turns_in_a_pass = int(counts.sum()) // (batch_size * n_workers)
        if not self._turns_in_a_pass:
            raise InputError(
                f"{counts.sum()} samples cannot give each of {n_workers} workers a batch of {batch_size}. "
                "So little data needs no --dataset.streaming."
            )
        self.turns_in_a_block = max(1, buffer_size // self._share)
        self._passes, self._groups, self._blocks = Memo(2), Memo(2 * world_size), Memo(world_size)

    def at(self, step: int) -> np.ndarray:
        """The global batch, rank after rank."""
        first = (step - 1) // self._n_workers % self._turns_in_a_pass % self.turns_in_a_block * self._share
        return np.concatenate([self.block(step, rank)[first : first + self._share] for rank in range(self._world_size)])

    def block(self, step: int, rank: int) -> np.ndarray:
        """The samples that the lane holds at `step`, in the order that it serves them."""
        turn, worker = divmod(step - 1, self._n_workers)
        epoch, turn = divmod(turn, self._turns_in_a_pass)
        lane, first_turn = rank * self._n_workers + worker, turn - turn % self.turns_in_a_block
        return self._blocks.get((epoch, lane, first_turn), lambda: self._make_block(epoch, lane, first_turn))

    def _make_block(self, epoch: int, lane: int, first_turn: int) -> np.ndarray:
        start = (lane * self._turns_in_a_pass + first_turn) * self._share
        stop = start + min(self.turns_in_a_block, self._turns_in_a_pass - first_turn) * self._share
        episodes, group_starts = self._passes.get(epoch, lambda: self._make_pass(epoch))
        first, last = (np.searchsorted(group_starts, [start, stop - 1], side="right") - 1).tolist()
        groups = [
            self._groups.get((epoch, group), lambda group=group: self._make_group(epoch, group, episodes))  # type: ignore[misc]
            for group in range(first, last + 1)
        ]
        samples = np.concatenate(groups)[start - group_starts[first] : stop - group_starts[first]]
        return self._generator(epoch, 2, start).permutation(samples)

    def _make_pass(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        episodes = self._generator(epoch, 0).permutation(len(self._counts))
        return episodes, np.append(0, np.cumsum(self._counts[episodes]))[:-1][::EPISODES_IN_A_GROUP]

    def _make_group(self, epoch: int, group: int, episodes: np.ndarray) -> np.ndarray:
        runs = [
            self._firsts[episode] + np.arange(start, min(start + _RUN, self._counts[episode]))
            for episode in episodes[group * EPISODES_IN_A_GROUP :][:EPISODES_IN_A_GROUP]
            for start in range(0, self._counts[episode], _RUN)
        ]
        return np.concatenate([runs[index] for index in self._generator(epoch, 1, group).permutation(len(runs))])

    def _generator(self, *position: int) -> np.random.Generator:
        return seeding.generator(self._seed, seeding.Stream.STREAM, *position)
