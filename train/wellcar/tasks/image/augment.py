"""Change each image of a batch at random, on the batch's device, without reading anything back from it."""

import math
from collections.abc import Collection

import torch
from torch.nn import functional


def augment(images: torch.Tensor, kinds: Collection[str]) -> torch.Tensor:
    """`images` are floats from 0 to 255, shaped (batch, channels, height, width)."""
    if {"shift", "crop", "flip", "rotate"} & set(kinds):
        images = _move(images, kinds)
    if "color" in kinds:
        images = _recolor(images)
    return _erase(images) if "erase" in kinds else images


def _move(images: torch.Tensor, kinds: Collection[str]) -> torch.Tensor:
    """All geometric changes in one resampling. Coordinates run from -1 to 1 across the image."""
    count, _, height, width = images.shape
    zoom_x = zoom_y = images.new_ones(count)
    x = y = angle = images.new_zeros(count)
    if "crop" in kinds:
        area, aspect = _uniform(images, 0.5, 1), _uniform(images, math.log(3 / 4), math.log(4 / 3)).exp()
        zoom_x, zoom_y = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
        x, y = _uniform(images, -1, 1) * (1 - zoom_x), _uniform(images, -1, 1) * (1 - zoom_y)
    if "shift" in kinds:
        x, y = x + _whole_pixels(images, width), y + _whole_pixels(images, height)
    if "flip" in kinds:
        zoom_x = torch.where(_uniform(images, 0, 1) < 0.5, -zoom_x, zoom_x)
    if "rotate" in kinds:
        angle = _uniform(images, -15, 15).deg2rad()
    # By hand, since `affine_grid` multiplies matrices, which autocast would round to less than a pixel's precision.
    zoom_x, zoom_y, x, y, cos, sin = (each.view(-1, 1, 1) for each in (zoom_x, zoom_y, x, y, angle.cos(), angle.sin()))
    across, down = zoom_x * (2 * _centres(images, width) - 1), zoom_y * (2 * _centres(images, height)[:, None] - 1)
    grid = torch.stack(
        [cos * across - sin * down * height / width + x, sin * across * width / height + cos * down + y], dim=-1
    )
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _whole_pixels(images: torch.Tensor, side: int) -> torch.Tensor:
    # A shift by part of a pixel would blur a small image.
    most = round(side / 20)
    return torch.randint(-most, most + 1, (len(images),), device=images.device) * (2 / side)


def _recolor(images: torch.Tensor) -> torch.Tensor:
    saturation, contrast, brightness = (_uniform(images, 0.7, 1.3).view(-1, 1, 1, 1) for _ in range(3))
    images = torch.lerp(images.mean(1, keepdim=True), images, saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast) * brightness


def _erase(images: torch.Tensor) -> torch.Tensor:
    def band(side: int) -> torch.Tensor:
        return (_centres(images, side) - _uniform(images, 0, 1)[:, None]).abs() < _uniform(images, 0.1, 0.25)[:, None]

    chosen = (_uniform(images, 0, 1) < 0.5).view(-1, 1, 1, 1)
    patch = band(images.shape[2])[:, None, :, None] & band(images.shape[3])[:, None, None, :]
    return torch.where(chosen & patch, images.mean((2, 3), keepdim=True), images)


def _centres(images: torch.Tensor, side: int) -> torch.Tensor:
    return (torch.arange(side, device=images.device) + 0.5) / side


def _uniform(images: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return images.new_empty(len(images)).uniform_(low, high)
