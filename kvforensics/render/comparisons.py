"""The screen of `compare`."""

from collections.abc import Sequence

from ..comparing.comparison import Comparison
from ..comparing.differences import Difference, Topic
from .headline import headline
from .screen import Screen
from .story import spell_files

MAX_FIGURES = 12  # of each part
MAX_WARNINGS = 4
MAX_NAME = 42


def show_comparison(comparison: Comparison) -> None:
    screen = Screen()
    for label, boot, analysis in zip(
        ("good", "bad"), (comparison.good, comparison.bad), comparison.analyses, strict=True
    ):
        start = f", from {boot.start:%Y-%m-%d %H:%M:%S}" if boot.start else ""
        screen.row(label, f"boot {boot.boot} of {spell_files(boot.files)}{start}\n{'  '.join(headline(analysis))}", "")
    first = [each for each in comparison.differences if each.bears_on_the_failure]
    others = [each for each in comparison.differences if not each.bears_on_the_failure]
    _part(screen, "These may bear on the failure (good -> bad):", first)
    _part(screen, "Other differences:" if first else "Differences (good -> bad):", others)
    screen.gap()
    if not comparison.differences:
        screen.say("The logs show no difference but their verdicts.")
    for spot in comparison.blind_spots:
        screen.say(f"- {spot}", hang=2, dim=True)
    screen.show()


def _part(screen: Screen, title: str, differences: Sequence[Difference]) -> None:
    if not differences:
        return
    screen.gap()
    screen.say(title)
    figures = [each for each in differences if each.topic != Topic.WARNING][:MAX_FIGURES]
    warnings = [each for each in differences if each.topic == Topic.WARNING][:MAX_WARNINGS]
    width = min(max((len(each.what) for each in figures), default=0), MAX_NAME)
    for each in figures:
        change = "differs; withheld" if each.good == each.bad else f"{each.good} -> {each.bad}"
        screen.say(f"{each.what:<{width}}  {change}", indent=2, hang=4)
    for each in warnings:
        screen.say(
            f"only {'bad' if each.bad else 'good'}  {each.bad or each.good}  {each.what}", indent=2, hang=4, most=2
        )
    if more := len(differences) - len(figures) - len(warnings):
        screen.say(f"{more:,} more in --json.", indent=2, dim=True)
