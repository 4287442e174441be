"""What `collect` says of its arrays, and its passages."""

from dataclasses import dataclass

import pandas as pd

from ...report.passages import Passage
from ...report.section import Section
from ...report.wording import counted
from ...runs.result import Result, Tables


@dataclass(frozen=True)
class CollectionReport:
    passages: dict[tuple[str, str, int], list[Passage]]  # by site, kind of feature and number
    were_chosen: bool  # whether the user named the features

    def finding(self, subject: str, tables: Tables) -> str:
        sites, first = tables["sites"], tables["examples"].iloc[0]
        where = sites.site.iloc[0] if len(sites) == 1 else counted(len(sites), "site")
        return (
            f"Stored {where} of {subject} at {counted(int(tables['texts'].tokens.sum()), 'token')} of "
            f"{counted(len(tables['texts']), 'text')}. At {first.site}, {first.kind} {first.number} is "
            f"highest, {first.value:.3g}, at the token “{first.token}” in text {first.text}."
        )

    def table(self, tables: Tables) -> pd.DataFrame:
        sites = tables["sites"]
        sizes = [f"{size / 1e6:,.1f}" for size in sites.bytes]
        return pd.DataFrame(
            {"site": sites.site, "file": sites.file, "shape": sites["shape"], "megabytes": sizes}
        )

    def sections(self, result: Result) -> list[Section]:
        files = (
            "Open one with numpy.load(file, mmap_mode='r'). Its rows are those of tokens.csv, and units.csv "
            "has each unit's mean and spread."
        )
        chosen = "" if self.were_chosen else " These units vary most; --units and --along choose others."
        reading = (
            "Each passage is from another text, and its highest token is marked. Darker tokens have higher "
            "values, from white at 0 or less to full colour at the first passage's; point at one for its "
            "value. A unit that is a vector, such as a head, counts by its length, and a direction by its "
            f"dot product.{chosen}"
        )
        return [
            Section("The arrays", files, table=result.table),
            Section("Top examples", reading),
            *(
                Section(f"{kind.capitalize()} {number} at {site}", "", passages=passages)
                for (site, kind, number), passages in self.passages.items()
            ),
        ]
