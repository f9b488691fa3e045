"""Small boots share one table, and each must get what it would get from a table of its own."""

import polars as pl
import pytest
from support import FIXTURES

import kvforensics
from kvforensics.replay.analysis import open_boots
from kvforensics.replay.model import table


@pytest.mark.parametrize("folder", ["stock", "stations"])
def test_boots_that_share_a_table_give_what_each_gives_alone(folder, monkeypatch):
    tables = map(kvforensics.read_events, sorted((FIXTURES / folder).glob("*.log")))
    events = pl.concat(own.with_columns(pl.col("boot") + 10 * number) for number, own in enumerate(tables))
    boots = open_boots(events)
    assert len({boot.table for boot in boots}) < len(boots) / 3
    shared = kvforensics.analyze(events).to_dict()

    monkeypatch.setattr(table, "SMALL_BOOT", 0)
    assert len({boot.table for boot in open_boots(events)}) == len(boots)
    assert kvforensics.analyze(events).to_dict() == shared
