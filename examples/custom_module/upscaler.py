"""A small network that enlarges a picture. Run this file to save seeded weights for it."""

import torch
from torch import nn


class Upscaler(nn.Module):
    def __init__(self, width: int, factor: int):
        super().__init__()
        self.factor = factor
        self.detail = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 3 * factor**2, 3, padding=1),
            nn.PixelShuffle(factor),
        )

    def forward(self, image):
        return nn.functional.interpolate(image, scale_factor=self.factor) + self.detail(image)


if __name__ == "__main__":
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(Upscaler(width=16, factor=2).state_dict(), "upscaler.safetensors")
