"""Which of a table's columns hold the label, the split, the group and the site."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from histopick._utils.text import listed, truncated_list
from histopick.datasets.groups import SLIDE_KEYS, patient_column
from histopick.datasets.listing import Item
from histopick.datasets.split_names import SPLIT_SPELLINGS
from histopick.errors import InputError
from histopick.schemas.datasets import ColumnRole
from histopick.tables import names

PATH_KEYS = (
    *("path", "image_path", "tile_path", "file_path", "filepath"),
    *("file", "filename", "file_name", "image", "image_name", "tile"),
)
FIRST_ROW_COUNTS = (
    "some files are listed twice, with different values. The first row of each is used."
)
# In the order of their claim.
_KEYS: dict[ColumnRole, tuple[str, ...]] = {
    "label": ("label", "class", "majority_vote_label", "labels", "class_name", "cls", "target"),
    "split": ("split", "partition", "set"),
    "group": ("patient", "patient_id", "subject", "subject_id", "case_id"),
    "site": tuple(
        f"{word}{ending}"
        for word in ("site", "hospital", "center", "centre", "medical_center", "scanner")
        for ending in ("", "_id", "_name")
    ),
}
_NO_VALUE = re.compile(r"nan|n/?a|null|#[a-z0-9/]+[!?]|#n/a|.*[\x00-\x1f].*", re.I | re.S)


@dataclass(frozen=True)
class Columns:
    roles: dict[str, ColumnRole]

    @classmethod
    def among(cls, columns: Iterable[str], given: Mapping[ColumnRole, str | None]) -> "Columns":
        """Find each role's column.

        `given` are the roles that are settled, or that None keeps empty.
        """
        free = [column for column in columns if column not in given.values()]
        # A nested field, such as `meta/patient`, goes by its last name too.
        by_key = {names.key(c.rpartition("/")[2]): c for c in reversed(free)}
        by_key |= {names.key(column): column for column in reversed(free)}

        def find(keys: Iterable[str]) -> str | None:
            return next((by_key[key] for key in keys if key in by_key), None)

        found = {role: find(keys) for role, keys in _KEYS.items()}
        # `group` is often a treatment arm, and a bare `case` may be the opposite of a control.
        patient = patient_column(column for column in free if names.key(column) != "case")
        found["group"] = found["group"] or patient or find(("group", "case", *SLIDE_KEYS))
        roles = {column: role for role, column in (found | dict(given)).items() if column}
        return cls(roles | {column: "unused" for column in free if column not in roles})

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
            elif role == "site" and not _NO_VALUE.fullmatch(row.get(column, "")):
                values[role] = _whole(row.get(column, ""))
            # A group is kept as it was typed too, so that it can be joined on.
            if column in row and (
                role == "unused"
                or (role == "group" and not row[column].islower() and not row[column].isdecimal())
            ):
                attributes[column] = row[column]
        if (split := values.get("split")) and split.lower() not in SPLIT_SPELLINGS:
            raise InputError(
                f"{place}: the split {split!r} is not train, val or test. If `{self['split']}` is "
                "no split, rename it."
            )
        return item._replace(
            label=values.get("label", item.label),
            split=SPLIT_SPELLINGS[split.lower()] if split else item.split,
            group=values["group"].casefold() if "group" in values else None,
            site=values.get("site"),
            attributes=tuple(attributes.items()),
        )


def describe_columns(roles: Mapping[str, ColumnRole]) -> str:
    by_role, wanted = {role: column for column, role in roles.items()}, [*_KEYS]
    facts = [f"the {role} is `{by_role[role]}`" for role in wanted if role in by_role]
    if absent := [role for role in wanted if role not in by_role]:
        facts.append(f"no column gives the {listed(absent).replace(' and ', ' or ')}")
    unused = truncated_list((column for column, role in roles.items() if role == "unused"), 10)
    return f"{'; '.join(facts)}." + (f" Also kept: {unused}." if unused else "")


def filled_cell(row: Mapping[str, str], column: str, place: str) -> str:
    if not (cell := row.get(column, "")) or _NO_VALUE.fullmatch(cell):
        raise InputError(f"{place} has no {column}, only {cell!r}. Fill it in or remove the row.")
    return _whole(cell)


def _whole(cell: str) -> str:
    """Turn 7.0 into 7, since a gap in a column of whole numbers makes pandas write it so."""
    return re.sub(r"^(\d+)\.0+$", r"\1", cell) if cell.endswith("0") else cell
