"""The benchmarks' networks in PyTorch, with random weights. The caller seeds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Tensor = Any


@dataclass(frozen=True)
class Network:
    """In fp32 and on the CPU."""

    module: Any
    inputs: tuple[Tensor, ...]
    takes_an_image: bool = False
    """Whether its one input is NCHW, so that the peer may choose its layout."""


def vision(name: str, batch: int) -> Network:
    """torchvision's, with batch-norm statistics taken from random images."""
    import torchvision

    model = torchvision.models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.uniform_(0.2, 0.6)
            layer.bias.data.normal_(0.3, 0.1)
    model(torch.randn(4, 3, 224, 224))
    return Network(model, (torch.randn(batch, 3, 224, 224),), takes_an_image=True)


class _Bert(nn.Module):
    """Under graph capture BertModel itself always builds a mask, which would cost the peer its
    fastest attention."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.model = BertModel(BertConfig(attn_implementation="sdpa"), add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        is_seen = None if mask is None else mask[:, None, None] > 0
        return self.model.encoder(self.model.embeddings(ids), attention_mask=is_seen)[0]


def bert(batch: int, tokens: int, padding: int = 0) -> Network:
    """With padding, its second input is a mask."""
    ids = torch.randint(0, 30000, (batch, tokens))
    mask = (torch.arange(tokens) < tokens - padding).long().repeat(batch, 1)
    return Network(_Bert(), (ids, mask) if padding else (ids,))


class _WhisperEncoder(nn.Module):
    def __init__(self) -> None:
        from transformers import WhisperConfig
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        super().__init__()
        config = WhisperConfig(
            d_model=512,
            encoder_layers=6,
            encoder_attention_heads=8,
            encoder_ffn_dim=2048,
            attn_implementation="sdpa",
        )
        self.model = WhisperEncoder(config)

    def forward(self, spectrogram: Tensor) -> Tensor:
        return self.model(spectrogram)[0]


def whisper_encoder() -> Network:
    """Of Whisper base, on 30 seconds."""
    return Network(_WhisperEncoder(), (torch.randn(1, 80, 3000),))


# Llama 3.2 1B's sizes.
_WIDTH, _HIDDEN_WIDTH, _HEAD_SIZE, _KEY_HEADS = 2048, 8192, 64, 8
_LLAMA_LAYERS = 4


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = _HEAD_SIZE // 2
    return heads * cos + torch.cat([-heads[..., half:], heads[..., :half]], -1) * sin


class _LlamaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(_WIDTH, 1e-5)
        self.query = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.key = nn.Linear(_WIDTH, _KEY_HEADS * _HEAD_SIZE, bias=False)
        self.value = nn.Linear(_WIDTH, _KEY_HEADS * _HEAD_SIZE, bias=False)
        self.mix = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.hidden_norm = nn.RMSNorm(_WIDTH, 1e-5)
        self.gate = nn.Linear(_WIDTH, _HIDDEN_WIDTH, bias=False)
        self.up = nn.Linear(_WIDTH, _HIDDEN_WIDTH, bias=False)
        self.down = nn.Linear(_HIDDEN_WIDTH, _WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Sequence[Tensor]) -> list[Tensor]:
        """The result, and the new tokens' keys and values."""
        normal = self.attention_norm(x)
        query, key, value = (
            layer(normal).view(1, x.shape[1], -1, _HEAD_SIZE).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
        keys = torch.cat([past[0], key], 2) if past else key
        values = torch.cat([past[1], value], 2) if past else value
        attended = functional.scaled_dot_product_attention(
            query, keys, values, is_causal=not past, enable_gqa=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normal = self.hidden_norm(x)
        return [x + self.down(functional.silu(self.gate(normal)) * self.up(normal)), key, value]


class _Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_LlamaBlock() for _ in range(_LLAMA_LAYERS))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cached = []
        for number, block in enumerate(self.blocks):
            x, *new = block(x, cos, sin, past[2 * number : 2 * number + 2])
            cached += new
        return x, *cached


def llama(tokens: int, past_tokens: int) -> Network:
    """Four of its layers."""
    angles = torch.rand(tokens, _HEAD_SIZE) * 6
    cache_count = 2 * _LLAMA_LAYERS if past_tokens else 0
    caches = [torch.randn(1, _KEY_HEADS, past_tokens, _HEAD_SIZE) for _ in range(cache_count)]
    return Network(_Llama(), (torch.randn(1, tokens, _WIDTH), angles.cos(), angles.sin(), *caches))


def _norm_and_silu(channels: int, groups: int = 32) -> Any:
    return nn.Sequential(nn.GroupNorm(groups, channels), nn.SiLU())


def _convolution(inputs: int, outputs: int) -> Any:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _VaeBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for _ in range(2):
            self.body.extend([_norm_and_silu(channels), _convolution(channels, channels)])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def vae_decoder() -> Network:
    """Stable Diffusion's in small: group norm, SiLU, large 3x3 convolutions and upsampling."""
    layers = [_convolution(4, 512)]
    for wide, narrow in ((512, 256), (256, 128)):
        layers += [_VaeBlock(wide), nn.Upsample(scale_factor=2), _convolution(wide, narrow)]
    layers += [_VaeBlock(128), _convolution(128, 3)]
    return Network(nn.Sequential(*layers), (torch.randn(1, 4, 64, 64),), takes_an_image=True)


class _InNhwc(nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, image: Tensor) -> Tensor:
        return self.module(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def one_layer(module: Any, *shape: int) -> Network:
    return Network(module, (torch.randn(*shape),))


def in_nhwc(module: Any, batch: int, channels: int, height: int, width: int) -> Network:
    """A layer on an image that lies as it does between convolutions."""
    return one_layer(_InNhwc(module), batch, height, width, channels)


def group_norm(*shape: int, groups: int = 32, is_nhwc: bool = True) -> Network:
    """With SiLU. `shape` is NCHW whatever the layout."""
    layers = _norm_and_silu(shape[1], groups)
    return in_nhwc(layers, *shape) if is_nhwc else one_layer(layers, *shape)


def linear(rows: int, depth: int, columns: int, bias: bool = True) -> Network:
    return one_layer(nn.Linear(depth, columns, bias), rows, depth)


class _Attention(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=self.is_causal, enable_gqa=query.shape[1] != key.shape[1]
        )


def attention(
    *,
    heads: int,
    queries: int,
    keys: int,
    head_size: int,
    batch: int = 1,
    key_heads: int | None = None,
    is_causal: bool = False,
) -> Network:
    query = torch.randn(batch, heads, queries, head_size)
    key, value = (torch.randn(batch, key_heads or heads, keys, head_size) for _ in range(2))
    return Network(_Attention(is_causal), (query, key, value))
