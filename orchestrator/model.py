"""The base of every value that is stored or sent."""

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    # Validators are built on first use, so a command pays only for the models it touches.
    model_config = ConfigDict(frozen=True, defer_build=True)
