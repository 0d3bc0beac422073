"""Which of a table's columns hold the label, the split, the group and the site."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from histopick._utils.text import listed, truncated_list
from histopick.datasets.groups import SLIDE_KEYS, patient_column
from histopick.datasets.listing import NO_VALUE, Item, fold_columns
from histopick.datasets.measurements import signs_of_a_scale
from histopick.datasets.split_names import SPLIT_SPELLINGS
from histopick.errors import InputError
from histopick.schemas.datasets import ColumnRole, StatedColumns, StatedRole
from histopick.tables import names

PATH_KEYS = (
    *("path", "image_path", "tile_path", "file_path", "filepath"),
    *("file", "filename", "file_name", "image", "image_name", "tile"),
    *("img", "img_path", "img_name", "image_file", "patch_path", "tile_name", "patch_name"),
)
FIRST_ROW_COUNTS = (
    "some files are listed twice, with different values. The first row of each is used."
)
# In the order of their claim.
_KEYS: dict[ColumnRole, tuple[str, ...]] = {
    "label": (
        *("label", "class", "majority_vote_label", "class_name", "cls", "target"),
        *("biological_class", "class_label", "label_name", "ground_truth"),
        *("label_id", "class_id", "class_index", "class_idx"),
    ),
    "split": ("split", "partition", "set", "subset", "data_split"),
    "group": ("patient", "patient_id", "subject", "subject_id", "case_id"),
    "site": tuple(
        f"{word}{ending}"
        for word in (
            "site",
            "hospital",
            "center",
            "centre",
            "medical_center",
            "medical_centre",
            "institution",
            "scanner",
        )
        for ending in ("", "_id", "_name")
    ),
}
_STATED: dict[StatedRole, ColumnRole] = {
    "path": "image",
    "label": "label",
    "split": "split",
    "patient": "group",
    "site": "site",
    "fold": "fold",
    "time": "time",
    "event": "event",
    "target": "target",
}
_KEPT = ("unused", "fold", "time", "event", "target")  # among an item's attributes
MOST_CLASSES, ROWS_FOR_A_LABEL = 100, 200_000
# A name that ends in one of the first words, or is made of the second alone, says where or which.
_NO_LABEL = re.compile(
    r"(.* )?(id|uuid|barcode|index|[xy]|coords?|path|file|filename|date|mrn|pid|accession)( \d+)?"
    r"|(([xy]|rows?|col|fold\d*|split|level|mpp|mag|magnification|batch|seed|slide|wsi|patient|case"
    r"|sample|specimen|block|code|name|number|no|tile|patch|image|width|height|size|year|unnamed"
    r"|min|max|\d+) ?)+"
)
_OF_SURVIVAL = re.compile(r"\b(event|censor\w*|survival|vital|os|dss|dfs|pfs|pfi)\b")


@dataclass(frozen=True)
class Columns:
    roles: dict[str, ColumnRole]

    @classmethod
    def among(
        cls,
        columns: Iterable[str],
        given: Mapping[ColumnRole, str | None],
        stated: StatedColumns,
    ) -> "Columns":
        """Find each role's column.

        `stated` are the user's names, which go before all else. `given` are the roles that the
        layout settles, or that None keeps empty.
        """
        columns, named = [*columns], dict[str, ColumnRole]()
        for word, role in _STATED.items():
            present = stated_among(columns, stated, word)
            if twice := named.keys() & present[:1]:
                raise InputError(
                    f"--column gives `{min(twice)}` two roles. Copy it for the second."
                )
            named |= dict.fromkeys(present if role in ("fold", "target") else present[:1], role)
        settled = {r: c for r, c in given.items() if r not in named.values() and c not in named}
        given = settled | dict.fromkeys(named.values())
        if "fold" in given:  # which a column that is merely named `split` must not overrule
            given.setdefault("split", None)
        free = [column for column in columns if column not in (*given.values(), *named)]
        # A nested field, such as `meta/patient`, goes by its last name too.
        by_key = {names.noun(c.rpartition("/")[2]): c for c in reversed(free)}
        by_key |= {names.noun(column): column for column in reversed(free)}
        by_key |= {names.key(column): column for column in reversed(free)}

        def find(keys: Iterable[str]) -> str | None:
            return next((by_key[key] for key in keys if key in by_key), None)

        found = {role: find(keys) for role, keys in _KEYS.items()}
        # `group` is often a treatment arm, and a bare `case` may be the opposite of a control.
        patient = patient_column(column for column in free if names.key(column) != "case")
        found["group"] = (
            found["group"]
            or patient
            or next(iter(stated_among(free, stated, "slide")), None)
            or find(("group", "case", *SLIDE_KEYS))
        )
        roles = {column: role for role, column in (found | dict(given)).items() if column}
        return cls(roles | named | {column: "unused" for column in free if column not in roles})

    def __getitem__(self, role: ColumnRole) -> str | None:
        return next((column for column, own in self.roles.items() if own == role), None)

    def fitting(self, rows: list[dict[str, str]], notes: list[str], source: str) -> "Columns":
        """Drop a split or a slide column whose cells do not serve as one."""
        split, group, roles = self["split"], self["group"], dict(self.roles)
        # One wrong cell is a slip, which is refused later. With none right, it is no split.
        is_a_split = any(row.get(split or "", "").lower() in SPLIT_SPELLINGS for row in rows)
        unfit = [split] if split and not is_a_split else []
        if group and names.key(group) in SLIDE_KEYS[2:] and not any(group in row for row in rows):
            unfit.append(group)
        for column in unfit:
            notes.append(
                f"{source}: `{column}` is not used, as no row has a {roles[column]} there."
            )
            roles[column] = "unused"
        return Columns(roles)

    def described(self, item: Item, row: Mapping[str, str], place: str) -> Item:
        """Return the item with what its row says. `place` names that row in an error."""
        values, attributes = dict[str, str](), {}
        for column, role in self.roles.items():
            if role in ("label", "split", "group"):
                values[role] = filled_cell(row, column, place)
            elif role == "site" and not NO_VALUE.fullmatch(row.get(column, "")):
                values[role] = _whole(row.get(column, ""))
            # A group is kept as it was typed too, so that it can be joined on.
            if column in row and (
                role in _KEPT
                or (role == "group" and not row[column].islower() and not row[column].isdecimal())
            ):
                attributes[column] = row[column]
        if (split := values.get("split")) and split.lower() not in SPLIT_SPELLINGS:
            raise InputError(
                f"{place}: the split {split!r} is not train, val or test. If `{self['split']}` is "
                "no split, name the real one with --column split=NAME, or rename it."
            )
        return item._replace(
            label=values.get("label", item.label),
            split=SPLIT_SPELLINGS[split.lower()] if split else item.split,
            group=values["group"].casefold() if "group" in values else None,
            site=values.get("site"),
            attributes=tuple(attributes.items()),
        )


def stated_among(columns: Iterable[str], stated: StatedColumns, role: StatedRole) -> list[str]:
    """List the columns that the user has given a role, in any letter case."""
    by_key = {spelt: c for c in columns for spelt in (names.key(c), c)}
    found = (by_key.get(name) or by_key.get(names.key(name)) for name in stated.get(role, ()))
    return [*dict.fromkeys(filter(None, found))]


def with_earlier(stated: StatedColumns, earlier: StatedColumns) -> StatedColumns:
    """Add the names that a table was read with before, since the new may be meant for another."""
    single = (role for role in stated if role not in ("fold", "target"))
    both = {role: [*dict.fromkeys([*stated[role], *earlier.get(role, ())])] for role in single}
    return earlier | stated | both


def require_stated(stated: StatedColumns, tables: Iterable[Iterable[str]]) -> None:
    """Refuse a name that none of the tables has, which is likely mistyped."""
    columns = [*dict.fromkeys(column for table in tables for column in table)]
    for role, typed in stated.items():
        for name in (name for name in typed if not stated_among(columns, {role: [name]}, role)):
            raise InputError(
                f"--column {role}={name}: no table that is given with it has that column. "
                f"They have: {truncated_list(columns, 30) or 'none'}."
            )


def has_outcomes(roles: Mapping[str, ColumnRole]) -> bool:
    """Tell whether a table is meant for survival or regression, and so needs no label."""
    return any(
        role in ("time", "target") or _OF_SURVIVAL.search(" ".join(names.words(column)))
        for column, role in roles.items()
    )


def label_among(
    source: Path, items: Iterable[Item], warnings: list[str], *, is_needed: bool
) -> str | None:
    """Find the one column that can be the label, of a table that names none as such."""
    cells: dict[str, Counter[str]] = defaultdict(Counter)
    for item in islice(items, ROWS_FOR_A_LABEL):
        for column, cell in item.attributes:
            if len(cells[column]) <= MOST_CLASSES and not NO_VALUE.fullmatch(cell):
                cells[column][cell] += 1
    if has_outcomes(dict.fromkeys(cells, "unused")):
        return None
    cells = {column: counts for column, counts in cells.items() if not patient_column([column])}
    possible = [
        column
        for column, counts in cells.items()
        if 2 <= len(counts) <= MOST_CLASSES
        and (len(cells) == 1 or len(counts) <= counts.total() / 2)
        and not (signs_of_a_scale(counts) or _NO_LABEL.fullmatch(" ".join(names.words(column))))
        and not all(re.search(r"\d{3}", cell) for cell in counts)  # as IDs do
    ]
    if len(possible) == 1:
        return possible[0]
    if possible:
        choice = (
            f"{source.name}: {listed(possible, 20)} could each be its label. Choose one, as in "
            f"--column {shlex.quote(f'label={possible[0]}')}."
        )
        if is_needed:
            raise InputError(choice)
        warnings.append(choice)
    return None


def describe_columns(roles: Mapping[str, ColumnRole]) -> str:
    by_role = {role: f"`{column}`" for column, role in roles.items()}
    folds = [] if "split" in by_role else fold_columns(roles)
    if folds:
        by_role["split"] = f"by the folds of {truncated_list(folds)}"
    shown = (*_KEYS, "time", "event", "target")
    facts = [f"the {role} is {by_role[role]}" for role in shown if role in by_role]
    if absent := [role for role in _KEYS if role not in by_role]:
        facts.append(f"no column gives the {listed(absent).replace(' and ', ' or ')}")
    unused = truncated_list((c for c in roles if roles[c] == "unused" and c not in folds), 10)
    return f"{'; '.join(facts)}." + (f" Also kept: {unused}." if unused else "")


def filled_cell(row: Mapping[str, str], column: str, place: str) -> str:
    if not (cell := row.get(column, "")) or NO_VALUE.fullmatch(cell):
        raise InputError(f"{place} has no {column}, only {cell!r}. Fill it in or remove the row.")
    return _whole(cell)


def _whole(cell: str) -> str:
    """Turn 7.0 into 7, since a gap in a column of whole numbers makes pandas write it so."""
    return re.sub(r"^(\d+)\.0+$", r"\1", cell) if cell.endswith("0") else cell
