"""A graph as a plain list: two nodes on each line."""

import re
from pathlib import Path

import networkx as nx

from netfl.errors import InputError
from netfl.scenario.sheets import Row, Sheet, cell, is_number

# The headings of the two columns, without case, spaces or underscores.
_HEADINGS = [
    re.compile(rf"(from)?(node|device|peer|client|vertex)?(id)?({words})(node|device|peer|client|vertex)?(id)?")
    for words in ("source|src|from|sender", "target|dst|dest|destination|to|receiver")
]
_PAIR = re.compile(r"(node|device|peer|client|vertex|id)[1a],(node|device|peer|client|vertex|id)[2b]")
_WHOLE = re.compile(r"(\d{1,18})([.,]0{1,2})?")
_NO_VALUE = re.compile(r"#[\w/]+[!?]?|nan|n/a|null", re.IGNORECASE)


def read_edge_list(path: Path) -> nx.Graph:
    """Nodes come in the order in which they are first named."""
    rows = [(line, cells) for line, given in Sheet(path, spaces=True).rows if any(cells := _cells(given))]
    graph = nx.Graph()
    for line, names in _headed(rows) or _bare(rows):
        if broken := next(filter(_NO_VALUE.fullmatch, names), None):
            raise InputError(f"line {line}: {broken!r} is not a node")
        nodes = [str(int(whole[1])) if (whole := _WHOLE.fullmatch(name)) else name for name in names if name]
        nx.add_path(graph, nodes)
    if not graph:
        raise InputError("holds no links: expected two nodes on each line")
    return graph


def _cells(cells: list[str]) -> list[str]:
    """Without comments, the attributes that networkx appends, and the marks that people put around or between nodes."""
    if cells[0].startswith(("#", "%", "//")) and not _NO_VALUE.fullmatch(cells[0]):
        return []
    text = re.sub(r"(\{|\s#(\s|$)).*", "", "\t".join(cells), flags=re.DOTALL)
    if numbers := re.fullmatch(r"[\s(\[]*(\d+)(?:\s*(?:-+|<->|,)\s*|\s+)(\d+)[\s)\],;]*", text):
        return [numbers[1], numbers[2]] if all(cells[:2]) else cells
    return text.split() if "{" in cells[0] else [name for name in text.split("\t") if name not in ("-", "--", "<->")]


def _headed(rows: list[Row]) -> list[Row]:
    """The two columns that a header names. Whatever stands above it is a title."""
    for number, (_, cells) in enumerate(rows[:20]):
        words = [re.sub(r"[\W_]", "", text.lower()) for text in cells]
        columns = [i for heading in _HEADINGS for i, word in enumerate(words) if heading.fullmatch(word)]
        if _PAIR.fullmatch(",".join(words[:2])):
            columns = [0, 1]
        if len(columns) == 2:
            return [(line, [cell(row, i) for i in columns]) for line, row in rows[number + 1 :] if row != cells]
    return []


def _bare(rows: list[Row]) -> list[Row]:
    rows = [(line, list(filter(None, cells))) for line, cells in rows]
    numbered = [all(map(is_number, cells)) for _, cells in rows]
    if any(numbered) and all(numbered[(first := numbered.index(True)) :]):
        # Words above a list of numbers are its title or header, unless they stand beside a number as a node would.
        rows = [row for i, row in enumerate(rows) if i >= first or (len(row[1]) == 2 and any(map(is_number, row[1])))]
    # A third column of whole numbers could as well belong to an adjacency list or matrix.
    weighted = all(len(cells) == 3 and is_number(cells[2]) for _, cells in rows) and any(
        not cells[2].isdigit() for _, cells in rows
    )
    for line, cells in rows:
        if len(cells) > 2 and not weighted:
            raise InputError(
                f"line {line} has {len(cells)} values, but a link has two nodes; "
                "if there are more columns, head those two with source and target"
            )
    return [(line, cells[:2]) for line, cells in rows]
