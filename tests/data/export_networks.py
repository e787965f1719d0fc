"""Writes `exported/`: small networks from both of PyTorch's exporters. Needs torch and timm."""

from pathlib import Path

import timm
import torch
from torch import nn
from torch.nn.functional import interpolate, max_pool2d, silu


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(*c, 3, padding=1) for c in ((3, 4), (4, 8), (8, 8)))
        self.up = nn.ConvTranspose2d(8, 8, 2, 2)
        self.mix = nn.Sequential(nn.GroupNorm(4, 16), nn.Conv2d(16, 4, 3, padding=1), nn.SiLU())
        self.head = nn.Sequential(nn.ConvTranspose2d(8, 2, 3, 2, 1, 1), nn.BatchNorm2d(2))

    def forward(self, x):
        fine = self.down[0](x).relu()
        middle = self.down[1](max_pool2d(fine, 2)).relu()
        coarse = self.down[2](max_pool2d(middle, 2)).relu()
        mixed = self.mix(torch.cat([self.up(coarse), middle], 1))
        return self.head(torch.cat([interpolate(mixed, scale_factor=2, mode="bilinear"), fine], 1))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv2d(3, 8, 6, 2, 2), nn.Conv2d(4, 4, 3, 2, 1)
        self.neck, self.head = nn.Conv2d(16, 8, 1), nn.Conv2d(12, 3 * 9, 1)

    def forward(self, x):
        left, right = silu(self.stem(x)).chunk(2, 1)
        pyramid = [silu(self.down(left))]
        for _ in range(3):
            pyramid.append(max_pool2d(pyramid[-1], 5, 1, 2))
        upsampled = interpolate(silu(self.neck(torch.cat(pyramid, 1))), scale_factor=2.0)
        y = self.head(torch.cat([upsampled, right], 1))
        batch, _, height, width = y.shape
        y = y.view(batch, 3, 9, height, width).permute(0, 1, 3, 4, 2).sigmoid()
        centres, sizes, scores = y.split((2, 2, 5), 4)
        cells = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        boxes = (centres * 2 + torch.stack(cells, 2).float()) * 8, (sizes * 2) ** 2, scores
        return torch.cat(boxes, 4).view(batch, -1, 9), pyramid[0]


def waveform():
    return nn.Sequential(
        *(nn.Conv1d(2, 8, 9, 2, 4), nn.BatchNorm1d(8), nn.GELU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(8, 8, 3, dilation=4, padding=4), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 5)),
    )


def vit():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "num_heads": 1, "mlp_ratio": 2}
    return timm.models.VisionTransformer(depth=1, num_classes=10, **sizes)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, network, shape in (
        ("unet", UNet(), (1, 3, 16, 16)),
        ("yolo", Detector(), (1, 3, 32, 32)),
        ("conv1d", waveform(), (2, 2, 200)),
        ("vit", vit(), (1, 3, 16, 16)),
    ):
        for exporter in ("torchscript", "dynamo"):
            path = Path(__file__).parent / "exported" / f"{name}-{exporter}.onnx"
            example = (torch.randn(shape),)
            if program := torch.onnx.export(
                network.eval(), example, path, dynamo=exporter == "dynamo"
            ):
                # It records stack traces, with the paths of the machine.
                for node in program.model.graph:
                    node.metadata_props.clear()
                program.save(path, external_data=True)
