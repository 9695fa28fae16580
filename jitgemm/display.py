"""A table that renders as text in a terminal and as HTML in Jupyter."""

import html
import io
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        from rich import box, console, table, text  # slow to import, and most programs print no table

        rich_table = table.Table(*self.columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in self.rows:
            rich_table.add_row(*(text.Text(str(cell)) for cell in row))
        buffer = io.StringIO()
        console.Console(file=buffer, width=1000, color_system=None, force_jupyter=False, markup=False).print(rich_table)
        return "\n".join([self.title, *(line.rstrip() for line in buffer.getvalue().splitlines())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def render_row(tag: str, cells: Sequence[object]) -> str:
            elements = (f'<{tag} style="text-align: left">{html.escape(str(cell))}</{tag}>' for cell in cells)
            return f"<tr>{''.join(elements)}</tr>"

        body = "".join(render_row("td", row) for row in self.rows)
        return f"<table><caption>{html.escape(self.title)}</caption>{render_row('th', self.columns)}{body}</table>"


class TableDisplayMixin:
    """A dataclass that inherits this needs `repr=False`; a class with other bases must list it first."""

    def build_table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.build_table())

    def _repr_html_(self) -> str:
        return self.build_table()._repr_html_()
