"""One part of a report: a title and an explanation, with a figure, a table or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .passages import Passage


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    figure: Figure | None = None
    name: str = ""  # of the figure, in `Result.figures` and in its files
    table: pd.DataFrame | None = None
    passages: Sequence[Passage] = ()
    prose: bool = False  # whether the table's cells are sentences, which keep their line breaks
    attention: dict[str, Any] | None = None  # the data of the attention viewer
    # Of a circuit's figure, in which a node can then be picked: both nodes, the receiver, and the score.
    edges: Sequence[tuple[str, str, str, str]] = ()
    precedes_notes: bool = False  # for a first section that belongs with the finding

    def wording(self) -> str:
        """Returns all that the section says in headwise's own words, a piece a line."""
        pieces = [self.title, self.text]
        if self.figure is not None:
            for axes in self.figure.axes:
                pieces += [axes.get_title(), axes.get_xlabel(), axes.get_ylabel()]
            pieces += [text.get_text() for legend in self.figure.legends for text in legend.texts]
        if self.table is not None:
            pieces += [str(heading) for heading in self.table.columns]
            # Other cells may be the user's texts.
            cells = list(map(str, self.table.to_numpy().ravel()))
            pieces += cells if self.prose else [cell for cell in cells if cell.endswith("]")][:1]
        return "\n".join(pieces)
