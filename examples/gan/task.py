"""A small DCGAN: two optimizers, a step of its own, and averaged weights.

python make_data.py && wellcar train --config job.yaml

Add `--processes 2` for two ranks. outputs/latest/model then has samples.npy, which the averaged generator drew.
"""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

import wellcar


class DigitsGan(wellcar.Task):
    class Settings(wellcar.Settings):
        latent: int = 16
        width: int = 16

    def model(self):
        latent, width = self.settings.latent, self.settings.width
        # Group norm, since batch norm's statistics would be each rank's own, and not those of the averaged weights.
        generator = nn.Sequential(
            nn.ConvTranspose2d(latent, 2 * width, 4),
            nn.GroupNorm(4, 2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
            nn.GroupNorm(4, width),
            nn.ReLU(),
            nn.Conv2d(width, 1, 3, padding=1),
            nn.Tanh(),
        )
        discriminator = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(2 * width, 1, 4),
        )
        return nn.ModuleDict({"generator": generator, "discriminator": discriminator})

    def dataset(self, channel):
        return wellcar.Arrays({"image": np.concatenate([np.load(file) for file in channel.files()])})

    def optimizer(self, model):
        lr = self.settings.lr
        return {name: torch.optim.Adam(part.parameters(), lr, betas=(0.5, 0.999)) for name, part in model.items()}

    def train_step(self, run, batch):
        generator, discriminator, real = run.model["generator"], run.model["discriminator"], batch["image"]
        fake = generator(torch.randn(len(real), self.settings.latent, 1, 1, device=real.device))

        d_loss = softplus(-discriminator(real)).mean() + softplus(discriminator(fake.detach())).mean()
        run.optimizers["discriminator"].zero_grad()
        run.backward(d_loss)
        run.optimizers["discriminator"].step()

        g_loss = softplus(-discriminator(fake)).mean()
        run.optimizers["generator"].zero_grad()
        run.backward(g_loss, inputs=list(generator.parameters()))
        run.optimizers["generator"].step()
        return {"d_loss": d_loss, "g_loss": g_loss}

    def export(self, model, folder):
        generator = model["generator"]
        noise = torch.randn(1024, self.settings.latent, 1, 1, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            np.save(folder / "samples.npy", generator(noise.to(generator[0].weight.device)).cpu().numpy())
