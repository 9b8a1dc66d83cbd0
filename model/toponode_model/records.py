"""The base class of the values that are stored as JSON, and the interval estimate."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable value that is stored as JSON. Its field names are the stored keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Estimate(Record):
    """A point estimate with its confidence interval, which is 95% unless stated otherwise."""

    value: float
    low: float
    high: float
