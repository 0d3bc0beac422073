"""Pages that are cut by a key, so that rows added meanwhile shift nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import gt, lt
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query
from sqlalchemy import BigInteger, Select, literal, tuple_
from sqlalchemy.orm import InstrumentedAttribute, Session

from histopick.errors import ConflictError
from histopick.schemas.common import MAX_EPOCH, Page

Row = TypeVar("Row")
Item = TypeVar("Item")


@dataclass
class _Paging:
    after: Annotated[int, Query(ge=-1, le=MAX_EPOCH)] = -1
    limit: Annotated[int, Query(ge=1, le=1000)] = 100

    def page(
        self,
        db: Session,
        query: Select[Row],
        key: InstrumentedAttribute[int],
        describe: Callable[[Sequence[Row]], list[Item]],
        *,
        descending: bool = False,
        by: InstrumentedAttribute[str] | None = None,
    ) -> Page[Item]:
        """Return a page, in the order of `by` and then of `key`.

        The cursor is its last row's key.
        """
        order = [key] if by is None else [by, key]
        if self.after >= 0:
            cursor: list[Any] = [literal(self.after, BigInteger)]
            if by is not None:
                place = db.scalar(query.with_only_columns(by).where(key == cursor[0]))
                if place is None:
                    raise ConflictError("The last page's last item is gone. Start from the first.")
                cursor.insert(0, place)
            query = query.where((lt if descending else gt)(tuple_(*order), tuple_(*cursor)))
        query = query.order_by(*(column.desc() if descending else column for column in order))
        rows = db.scalars(query.limit(self.limit + 1)).all()
        last = getattr(rows[self.limit - 1], key.key) if len(rows) > self.limit else None
        return Page(items=describe(rows[: self.limit]), next=last)


Paging = Annotated[_Paging, Depends()]
