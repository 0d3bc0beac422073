"""Teams, their tokens, and the record of what they changed."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from histopick.schemas.common import Label, Request

TokenRole = Literal["reader", "writer", "admin"]  # each may do all that those before it may
Visibility = Literal["team", "lab"]


class Sharing(Request):
    visibility: Visibility


class Owned(BaseModel):
    id: int
    name: str
    team: str
    own: bool = Field(description="Whether it is the caller's team's.")
    visibility: Visibility

    @property
    def full_name(self) -> str:
        return self.name if self.own else f"{self.team}/{self.name}"


class Identity(BaseModel):
    team: str
    role: TokenRole
    token: int | None = Field(None, description="The id of the caller's token.")
    note: str | None = Field(None, description="Where the data is, if this team may not see it.")


class TokenCreate(Request):
    role: TokenRole
    name: Label = Field("unnamed", description="Who or what uses it.")
    unique: bool = Field(False, description="Refuse if a token of this name is in use.")


class TokenInfo(BaseModel):
    id: int
    name: str
    role: TokenRole
    created_at: datetime
    revoked_at: datetime | None


class NewToken(TokenInfo):
    token: str = Field(description="Shown only this once.")


class EventInfo(BaseModel):
    id: int
    actor: str
    change: str
    created_at: datetime
