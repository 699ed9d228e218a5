"""The server's JSON responses. Their docstrings and descriptions appear on the OpenAPI page."""

from typing import Literal

from pydantic import BaseModel, Field


class Outputs(BaseModel):
    """The optional parts of a `Record`."""

    regions: bool = True
    overlay: bool = False
    mask: bool = False


class Region(BaseModel):
    """A connected part of the mask."""

    class_name: str
    bbox: list[int] = Field(description="Left, top, width and height in the upright image.")
    score: float


class Record(BaseModel, extra="allow"):
    """One image's result. It also has the other columns of `salnet predict`."""

    verdict: Literal["pass", "fail", "invalid"] | None = Field(
        None, description="Null if the model has no normal class."
    )
    defect_class: str | None = Field(None, description="Null unless the verdict is fail.")
    flagged: bool | None = Field(None, description="Whether the verdict is fail or invalid.")
    alarm: float | None = Field(None, description="The image is flagged above the threshold.")
    threshold: float | None = None
    ood_score: float | None = Field(None, description="The image is invalid above 1.")
    predicted: str = Field(description="The best class, whatever the verdict.")
    score: float
    probability: float | None
    scores: dict[str, float] = Field(description="By class.")
    regions: list[Region] | None = Field(None, description="Null if they were not requested.")
    checksum: str = Field(description="Of the model file.")
    overlay: str | None = Field(None, description="A PNG file in Base64, on request.")
    mask: str | None = Field(None, description="A PNG file in Base64, on request.")


class Failure(BaseModel):
    """An error, which is never a pass."""

    verdict: Literal["invalid"]
    flagged: Literal[True]
    error: str


class Health(BaseModel):
    """The model is loaded."""

    status: Literal["ok"]
    checksum: str = Field(description="Of the model file.")
