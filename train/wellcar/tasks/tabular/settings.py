"""Settings of the tabular task."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from wellcar.data.tables.settings import TableSettings
from wellcar.settings.schema import Settings
from wellcar.tasks.supervised_settings import SupervisedSettings


class TabularSettings(SupervisedSettings, TableSettings, Settings):
    problem: Literal["auto", "classification", "regression"] = Field(
        "auto", description="`auto` is regression for a numeric target, unless it has only a few whole values."
    )
    features: list[str] | None = Field(
        None, description="The only columns to learn from. Default: all but ids, free text and constants."
    )
    ignore: list[str] = Field([], description="Columns to leave out.")
    categorical: list[str] = Field([], description="Columns to read as categories, whatever they look like.")
    numeric: list[str] = Field([], description="Columns to read as numbers, whatever they look like, dates included.")
    time_column: str | None = Field(None, description="Validate on the latest rows by this date or number.")
    group_column: str | None = Field(None, description="Keep rows that share this value on one side of the split.")
    hidden: list[Annotated[int, Field(ge=1)]] = Field([128, 128], description="The widths of the hidden layers.")
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout after each hidden layer.")
    bins: int | None = Field(
        None,
        ge=1,
        le=256,
        description="The most pieces that a number's range is cut into. Default: 48, or fewer in a wide table.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model not in (None, "mlp"):
            raise ValueError(f"the tabular task's only model is mlp, not {self.model!r}; set its size with hidden")
        if self.time_column and self.group_column:
            raise ValueError("give time_column or group_column, not both; for both, make a validation channel")
        return self
