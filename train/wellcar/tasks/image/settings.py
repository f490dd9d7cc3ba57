"""Settings of the image task."""

from typing import Literal

from pydantic import Field

from wellcar.data.tables.settings import TableSettings
from wellcar.settings.schema import Settings
from wellcar.tasks.supervised_settings import SupervisedSettings


class ImageSettings(SupervisedSettings, TableSettings, Settings):
    image_column: str | None = Field(
        None, description="In a table, the column of image paths. Default: the one that names the images."
    )
    image_size: int | None = Field(
        None,
        ge=4,
        le=4096,
        description="The side, in pixels, that images are resized to. "
        "Default: the timm model's own; for `cnn`, the images' own, up to 96.",
    )
    pretrained: bool = Field(True, description="Whether a timm model starts from its pretrained weights.")
    augment: list[Literal["none", "shift", "crop", "flip", "rotate", "color", "erase"]] | None = Field(
        None,
        description="Random changes to training images: `none`, or any of `shift`, `crop`, `flip`, `rotate`, `color` "
        "and `erase`. Default: `shift` for `cnn`, and `crop,flip` for a timm model.",
    )
    label_smoothing: float = Field(0.0, ge=0, lt=1, description="The share of each label spread over all classes.")
    skip_unreadable: bool = Field(False, description="Name unreadable images and leave them out, instead of failing.")
