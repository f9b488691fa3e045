"""Runs `events --sql`. polars' SQL can read and write files, so a query must first fit a grammar that cannot."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

import polars as pl

from kvforensics.parsers.errors import InputError

# Any other spelling, such as a nested comment or an escaped quote, might end elsewhere for polars than it does here.
TOKEN = re.compile(
    r"""
      (?P<blank> \s+ | --[^\r\n]* | /\*\s[^*/]*\*/ )
    | (?<!\w) '(?: [^'\\] | \\[^'] )*' | "[^"\\]*" | `[^`\\]*`
    | \w+ | (?!/\*) [-+*/%<>=!~^&|.,:()\[\]]
    """,
    re.VERBOSE,
)
# Without a dot, a slash or a call, it can only mean `events` or a table that the query itself defines.
TABLE_NAME = re.compile(r'\w+|"\w+"')
QUERY_STARTS = {"select", "with", "values"}
BEFORE_A_TABLE = {"from", "join", "apply", "lateral", "table", "into", "update"}
AFTER_THE_TABLES = {"select", "where", "group", "having", "window", "qualify", "order", "limit"}
TAKE_FROM_AS_AN_ARGUMENT = {"extract", "substring", "substr", "trim", "overlay"}


@dataclass
class Level:
    """The query, or a pair of brackets in it."""

    function: str = ""  # the word before the bracket
    lists_tables: bool = False
    wants_a_table: bool = False


def query(events: pl.DataFrame, sql: str) -> pl.DataFrame:
    tokens = _tokens(sql.rstrip("; \t\r\n"))
    if next((token for token in tokens if token != "("), None) not in QUERY_STARTS:
        raise _refusal("this is no SELECT")
    _check_tables(tokens)
    context = pl.SQLContext(events=events.with_columns(pl.col(pl.Categorical).cast(pl.String)))
    try:
        return context.execute(sql, eager=True)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"--sql: {_complaint(str(error).splitlines()[0], sql, events.columns)}") from None


def _complaint(message: str, sql: str, columns: list[str]) -> str:
    """polars speaks of its own types, and lists every column, which does not fit a line."""
    if message.startswith("cannot compare 'date"):
        return (
            "a time needs its date and type, as in time > timestamp '2026-09-04 21:29:28'; or use --since and --until"
        )
    if not (unknown := re.match(r'unable to find column "([^"]*)"', message)):
        return f"{message} (the table is called `events`)"
    if re.search(rf'[=(,]\s*"{re.escape(unknown[1])}"', sql) and not get_close_matches(unknown[1], columns):
        return f"double quotes name a column; write the value as '{unknown[1]}'"
    likely = get_close_matches(unknown[1].lower(), columns)
    hint = f"did you mean {' or '.join(likely)}?" if likely else "`select * from events limit 0` lists them"
    return f"there is no column {unknown[1]}; {hint}"


def _refusal(why: str) -> InputError:
    return InputError(f"--sql takes one SELECT on the table `events`: {why}")


def _tokens(sql: str) -> list[str]:
    tokens, position = [], 0
    while position < len(sql):
        match = TOKEN.match(sql, position)
        if not match:
            raise _refusal(f"it cannot go on with {sql[position : position + 20]!r}")
        if not match["blank"]:
            tokens.append(match[0].lower())
        position = match.end()
    return tokens


def _check_tables(tokens: list[str]) -> None:
    """Wherever a table can stand, there must be a plain name, a subquery or UNNEST."""
    levels = [Level()]
    for position, token in enumerate(tokens):
        level, before = levels[-1], ["", "", *tokens[max(position - 2, 0) : position]][-2:]
        is_a_table, level.wants_a_table = level.wants_a_table, False
        if token in ("(", "["):
            levels.append(Level(before[-1], lists_tables=is_a_table, wants_a_table=is_a_table))
        elif token in (")", "]"):
            levels = levels[:-1] or [Level()]
        elif token in BEFORE_A_TABLE and not (token == "from" and _is_in_an_expression(level, before)):
            level.lists_tables = level.wants_a_table = True
        elif is_a_table:
            following = tokens[position + 1 : position + 2]
            opens_a_subquery = token in QUERY_STARTS and before[-1] == "("
            is_a_name = TABLE_NAME.fullmatch(token) and following not in (["("], ["."])
            if not (opens_a_subquery or is_a_name or token == "unnest"):
                raise _refusal(f"{token} is not that table")
            level.lists_tables = not opens_a_subquery
        elif token == ",":
            level.wants_a_table = level.lists_tables
        elif token in AFTER_THE_TABLES and before[-1] not in ("as", "."):
            level.lists_tables = False


def _is_in_an_expression(level: Level, before: list[str]) -> bool:
    """Whether FROM is that of `extract(hour from time)` or `is distinct from`."""
    return level.function in TAKE_FROM_AS_AN_ARGUMENT or before in (["is", "distinct"], ["not", "distinct"])
