"""The screen of `compare`."""

import re
from collections.abc import Sequence, Set

from kvforensics.parsers.quoting.vocabulary import WITHHELD

from ..comparing.comparison import Comparison
from ..comparing.differences import OWN_ARGUMENTS, Difference, Topic, legible_words
from .headline import headline
from .screen import Screen
from .story import spell_files

MAX_ARGUMENTS = 10  # of each part
MAX_WARNINGS = 3
MAX_NAME = 42
RUN_OF_WITHHELD = re.compile(rf"{re.escape(WITHHELD)}(?: {re.escape(WITHHELD)})+")
# Arguments that change with another, by how their names begin
FOLLOWERS = {
    "model_path": ("tokenizer_path", "served_model_name"),
    "speculative_algorithm": ("speculative_",),
    "disaggregation_mode": ("disaggregation_",),
    "enable_hierarchical_cache": ("hicache_",),
    "cuda_graph_max_bs": ("cuda_graph_bs",),
}


def show_comparison(comparison: Comparison, whole: bool = False) -> None:
    screen = Screen()
    for label, boot, analysis in zip(
        ("good", "bad"), (comparison.good, comparison.bad), comparison.analyses, strict=True
    ):
        start = f", from {boot.start:%Y-%m-%d %H:%M:%S}" if boot.start else ""
        screen.row(label, f"boot {boot.boot} of {spell_files(boot.files)}{start}\n{'  '.join(headline(analysis))}", "")
    first = [each for each in comparison.differences if each.bears_on_the_failure]
    others = [each for each in comparison.differences if not each.bears_on_the_failure]
    followers = _followers([each.what for each in comparison.differences])
    for title, part in (
        ("These may bear on the failure (good -> bad):", first),
        ("Other differences:" if first else "Differences (good -> bad):", others),
    ):
        _part(screen, title, part, part if whole else _chief(part, followers))
    screen.gap()
    if not comparison.differences:
        screen.say("There is no difference in what could be compared.")
    for spot in comparison.blind_spots:
        screen.say(f"- {spot}", hang=2, dim=True)
    screen.explain_what_is_withheld()
    screen.show()


def _part(screen: Screen, title: str, differences: Sequence[Difference], shown: Sequence[Difference]) -> None:
    if not differences:
        return
    screen.gap()
    screen.say(title)
    figures = [_cells(each) for each in shown if each.topic != Topic.WARNING]
    width = min(max((len(what) for what, _ in figures), default=0), MAX_NAME)
    for what, change in figures:
        screen.say(f"{what:<{width}}  {change}", indent=2, hang=4)
    for each in (each for each in shown if each.topic == Topic.WARNING):
        screen.say(f"only the {'bad' if each.bad else 'good'} boot warns, at {each.bad or each.good}", indent=2, hang=4)
        screen.say(RUN_OF_WITHHELD.sub(WITHHELD, each.what), indent=6, dim=True, most=2)
    if more := len(differences) - len(shown):
        screen.say(f"{more:,} more with --all.", indent=2, dim=True)


def _cells(difference: Difference) -> tuple[str, str]:
    if difference.what == OWN_ARGUMENTS:  # their names would only bury what follows
        return "SGLang", "another release, with other arguments"
    is_withheld = difference.good == difference.bad
    return difference.what, f"differs {WITHHELD}" if is_withheld else f"{difference.good} -> {difference.bad}"


def _chief(differences: Sequence[Difference], followers: Set[str]) -> list[Difference]:
    """Only arguments are many, so they alone are cut off: they must not crowd out what was measured."""
    arguments = [each for each in differences if each.topic == Topic.ARGUMENT and each.what not in followers]
    warnings = [each for each in differences if each.topic == Topic.WARNING and legible_words(each.what)]
    kept = (*arguments[:MAX_ARGUMENTS], *warnings[:MAX_WARNINGS])
    return [each for each in differences if each in kept or each.topic not in (Topic.ARGUMENT, Topic.WARNING)]


def _followers(names: Sequence[str]) -> set[str]:
    """One that was put before its leader, as when the error names it, stands by itself."""
    leaders = [(position, FOLLOWERS[name]) for position, name in enumerate(names) if name in FOLLOWERS]
    return {name for position, starts in leaders for name in names[position + 1 :] if name.startswith(starts)}
