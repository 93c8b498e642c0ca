"""A U-Net small enough to train on a CPU. A pretrained timm backbone may replace its encoder."""

import torch
from torch import nn
from torch.nn import functional

CHANNELS = 48


def make_conv_block(inputs, outputs, stride=1, kernel=3):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def make_stem(inputs, stride):
    """From pixels to cells. Large cells keep more detail if they are reached in two steps."""
    if stride % 8:
        return make_conv_block(inputs, CHANNELS, stride, kernel=stride + stride // 2 * 2)
    return nn.Sequential(
        make_conv_block(inputs, 16, stride // 2, stride // 2),
        make_conv_block(16, CHANNELS, 2, kernel=4),
    )


class SmallEncoder(nn.Module):
    """Returns features at `stride`, and at two, four and eight times that."""

    def __init__(self, inputs, stride):
        super().__init__()
        downsamplers = [
            make_stem(inputs, stride),
            *(make_conv_block(CHANNELS, CHANNELS, 2) for _ in range(3)),
        ]
        self.stages = nn.ModuleList(
            nn.Sequential(block, make_conv_block(CHANNELS, CHANNELS)) for block in downsamplers
        )

    def forward(self, data):
        return [data := stage(data) for stage in self.stages]


class TimmEncoder(nn.Module):
    """Returns the backbone's features at `stride` and coarser, each with CHANNELS channels."""

    def __init__(self, inputs, stride, name, pretrained):
        import timm  # only here, so that the rest runs without it

        super().__init__()
        self.backbone = timm.create_model(name, pretrained, in_chans=inputs, features_only=True)
        info = self.backbone.feature_info
        levels = zip(info.channels(), info.reduction(), strict=True)
        self.stages = nn.ModuleList(
            make_conv_block(channels, CHANNELS, kernel=1)
            for channels, reduction in levels
            if reduction >= stride
        )

    def forward(self, data):
        levels = self.backbone(data)[-len(self.stages) :]
        return [stage(level) for stage, level in zip(self.stages, levels, strict=True)]


class Network(nn.Module):
    """From (batch, `inputs`, H, W) to (batch, `outputs`, H // `stride`, W // `stride`)."""

    def __init__(self, outputs, stride, backbone=None, pretrained=True, inputs=3):
        super().__init__()
        self.arguments = {
            "outputs": outputs,
            "stride": stride,
            "backbone": backbone,
            "inputs": inputs,
        }
        self.encoder = (
            TimmEncoder(inputs, stride, backbone, pretrained)
            if backbone
            else SmallEncoder(inputs, stride)
        )
        # The head is linear, so many outputs need more features.
        widths = [CHANNELS for _ in self.encoder.stages[1:]]
        widths[-1] *= 2 if outputs > 2 * CHANNELS else 1
        self.up = nn.ModuleList(make_conv_block(CHANNELS, width) for width in widths)
        self.head = nn.Conv2d(widths[-1], outputs, 1)
        nn.init.zeros_(self.head.weight)  # targets are nearly all 0
        nn.init.zeros_(self.head.bias)
        self.to(memory_format=torch.channels_last)

    def forward(self, data):
        with torch.autocast(data.device.type, torch.bfloat16, has_fast_bfloat16(data.device)):
            *finer, features = self.encoder(data.contiguous(memory_format=torch.channels_last))
            for up, skipped in zip(self.up, reversed(finer), strict=True):
                features = up(skipped + functional.interpolate(features, skipped.shape[2:]))
        maps = self.head(features.float())  # bfloat16 is too coarse for sub-cell peak positions
        size = tuple(side // self.arguments["stride"] for side in data.shape[2:])
        return (
            maps if maps.shape[2:] == size else functional.interpolate(maps, size, mode="bilinear")
        )


def has_fast_bfloat16(device):
    """Hardware with no instructions for it would be many times slower than with float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def count_input_channels(dataset):
    """1 with color="gray", and otherwise 3."""
    return dataset.fields["data"].shape[0]


def get_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
