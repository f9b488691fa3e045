"""Lining up lines that have no counter."""

from kvforensics.replay.compare.alignment import Overlap, best_overlap


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_the_longest_stretch_wins_and_of_equal_ones_the_nearest():
    assert best_overlap([3, 4, 5, 9], [1, 2, 3, 4, 5, 6]) == Overlap(offset=2, length=3)
    assert best_overlap([1, 2, 1, 7], [2, 1, 2, 8]) == Overlap(offset=-1, length=2)
    assert best_overlap([1], [2]) == Overlap(offset=0, length=0)


def test_lines_that_are_all_alike_are_walked_once():
    reference = Counted([1] * 1000)
    assert (best_overlap(reference, [1] * 1000), reference.reads) == (Overlap(0, 1000), 1000)
