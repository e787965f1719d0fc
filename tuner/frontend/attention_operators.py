"""ONNX's Attention, and ONNX Runtime's Attention, MultiHeadAttention and GroupQueryAttention."""

from typing import Any

import numpy as np

from tuner.frontend.heads import (
    after_past,
    are_first_keys,
    attend,
    band_bias,
    bias_of,
    merged_heads,
    split_heads,
)
from tuner.frontend.rotary import rotated
from tuner.frontend.scatters import written_from
from tuner.frontend.site import Site

_DEFAULT_MASK_FILTER = -10000.0


def _given_bias(site: Site, mask: str, keys: int) -> str:
    """A mask that is shorter than the keys hides the rest."""
    if site.is_one_of(mask, "bool"):
        mask = bias_of(site, mask)
    elif not site.is_one_of(mask, "float32"):
        raise site.refusal(f"a mask of {site.dtype(mask)}")
    return site.padded(mask, len(site.shape(mask)) - 1, keys, -np.inf)


def attention(site: Site) -> None:
    given = site.attributes
    if given.get("scale") == 0:
        raise site.refusal("a scale of 0")
    mask, past_key, past_value, counts = map(site.input, range(3, 7))
    query = split_heads(site, site.input(0), given.get("q_num_heads", 0))
    key, value = (split_heads(site, site.input(n), given.get("kv_num_heads", 0)) for n in (1, 2))
    key, value = after_past(site, past_key, key), after_past(site, past_value, value)
    biases = [_given_bias(site, mask, site.shape(key)[2])] if mask else []
    first: Any = site.shape(past_key)[2] if past_key else 0
    if counts:
        site.check_indices(6, 0, site.shape(key)[2])
        biases.append(bias_of(site, are_first_keys(site, key, counts)))
        first = site.emit("Sub", counts, np.int64(site.shape(query)[2]))
    before = given.get("left_window_size", -1)
    after = 0 if given.get("is_causal") else given.get("right_window_size", -1)
    if max(before, after) >= 0:
        biases.append(band_bias(site, query, key, first, before, after))
    done = attend(
        site, query, key, value, biases, may_see_nothing=bool(mask or counts or before >= 0)
    )
    scores = done.scaled, done.capped, done.biased, done.weights
    result = done.result if site.rank(site.input(0)) == 4 else merged_heads(site, done.result)
    site.finish_all(result, key, value, scores[given.get("qk_matmul_output_mode", 0)])


def _are_unpadded(site: Site, position: int, key: str) -> str:
    """From a mask of zeros and ones, from lengths, or from ends followed by starts."""
    mask, (batch, _, keys, _) = site.input(position), site.shape(key)
    shape = site.shape(mask)
    if len(shape) in (2, 3) and (shape[0], shape[-1]) == (batch, keys):
        rows = site.reshape(mask, [batch, 1, shape[1] if len(shape) == 3 else 1, keys])
        return site.emit("Greater", rows, np.zeros((), site.dtype(mask)))
    if shape not in ([batch], [2 * batch]):
        raise site.refusal(f"a mask of shape {shape}")
    site.check_indices(position, 0, keys)
    before_the_end = are_first_keys(site, key, site.slice(mask, 0, 0, batch))
    if shape == [batch]:
        return before_the_end
    before_the_start = are_first_keys(site, key, site.slice(mask, 0, batch, 2 * batch))
    return site.emit("And", before_the_end, site.emit("Not", before_the_start))


def _with_padding_mask(site: Site, query: str, key: str, value: str, mask_position: int) -> str:
    """What ONNX Runtime's Attention and MultiHeadAttention share, down to their sixth input."""
    biases = [site.input(5)] if site.input(5) else []
    if site.input(mask_position):
        hidden = site.attributes.get("mask_filter_value", _DEFAULT_MASK_FILTER)
        biases.append(bias_of(site, _are_unpadded(site, mask_position, key), hidden))
    if site.attributes.get("unidirectional") and site.shape(query)[2] > 1:
        first = site.shape(key)[2] - site.shape(query)[2]
        biases.append(band_bias(site, query, key, first, before=-1, after=0))
    return merged_heads(site, attend(site, query, key, value, biases).result)


def projecting_attention(site: Site) -> None:
    """ONNX Runtime's Attention, which has the weights of its queries, keys and values."""
    site.refuse_all_but(
        *("mask_filter_value", "num_heads", "qkv_hidden_sizes", "scale", "unidirectional"),
        do_rotary=[0],
        past_present_share_buffer=[0],
    )
    projected = site.emit("MatMul", site.input(0), site.input(1))
    if site.input(2):
        projected = site.emit("Add", projected, site.input(2))
    widths = site.attributes.get("qkv_hidden_sizes") or [site.shape(projected)[2] // 3] * 3
    heads = site.attributes["num_heads"]
    query, key, value = (split_heads(site, x, heads) for x in site.split(projected, 2, widths))
    if (past := site.input(4)) and not site.is_empty(past):
        halves = (site.reshape(x, site.shape(past)[1:]) for x in site.split(past, 0, [1, 1]))
        key, value = (after_past(site, *pair) for pair in zip(halves, (key, value), strict=True))
    results = [_with_padding_mask(site, query, key, value, mask_position=3)]
    if site.gives(1):
        results.append(site.concat([site.reshape(x, [1, *site.shape(x)]) for x in (key, value)], 0))
    site.finish_all(*results)


def multi_head_attention(site: Site) -> None:
    site.refuse_all_but("mask_filter_value", "num_heads", "scale", "unidirectional")
    site.refuse_inputs_from(8, "a shared buffer")
    parts = [site.input(n) for n in range(3)]
    if not all(parts):
        raise site.refusal("packed queries, keys or values")
    heads = site.attributes["num_heads"]
    if bias := site.input(3):
        hidden = site.shape(parts[0])[2]
        biases = site.split(bias, 0, [hidden, hidden, site.shape(bias)[0] - 2 * hidden])
        # Keys and values that come split into heads have their biases already.
        pairs = zip(parts, biases, strict=True)
        parts = [site.emit("Add", x, own) if site.rank(x) == 3 else x for x, own in pairs]
    query, key, value = (split_heads(site, x, heads) for x in parts)
    if site.attributes.get("unidirectional") and site.shape(query)[2] not in (
        1,
        site.shape(key)[2],
    ):
        raise site.refusal("unidirectional, and more or fewer new keys than queries")
    key, value = after_past(site, site.input(6), key), after_past(site, site.input(7), value)
    site.finish_all(_with_padding_mask(site, query, key, value, mask_position=4), key, value)


def _grouped_heads(site: Site) -> list[str]:
    counts = [site.attributes["num_heads"], *[site.attributes["kv_num_heads"]] * 2]
    if not site.input(1):
        return site.split(split_heads(site, site.input(0), sum(counts)), 1, counts)
    return [split_heads(site, site.input(n), heads) for n, heads in enumerate(counts)]


def _total_length(site: Site, queries: int, capacity: int) -> int:
    """Of the longest sequence, with its new tokens. Unless the model fixes it, it must fit in the
    past's buffer, since it would otherwise decide the shape of the present."""
    if site.constant(site.input(6)) is not None:
        if (total := site.whole_number(6, "a total length")) < queries:
            raise site.fault(f"its total length of {total} is less than its {queries} queries")
        return total
    if capacity < queries:
        raise site.refusal("a total length that the model does not fix, and no buffer to hold it")
    site.check_indices(6, queries, capacity)
    return capacity


def _past_lengths(site: Site, counts: str, queries: int) -> str:
    """`counts` include the new tokens. A first prompt has no past, whatever they say."""
    is_prompt = site.emit("Equal", site.as_int64(site.input(6)), np.int64(queries))
    if site.constant(is_prompt):
        return site.literal(np.zeros(site.shape(counts), np.int64))
    return site.emit("Where", is_prompt, np.int64(0), site.emit("Sub", counts, np.int64(queries)))


def _cache_with(site: Site, past: str, new: str, starts: str, length: int) -> str:
    """As ONNX Runtime gives it where it has a buffer of its own: zeros follow the new tokens."""
    if not past or site.is_empty(past):
        return site.padded(new, 2, length, 0)
    cache = site.padded(past, 2, length, 0)
    is_past = site.transpose(are_first_keys(site, cache, starts), 0, 1, 3, 2)
    return written_from(site, site.emit("Where", is_past, cache, np.float32(0)), new, 2, starts)


def _turned_by_position(site: Site, parts: list[str], starts: str, total: int) -> list[str]:
    tables = site.input(7), site.input(8)
    rows, (batch, _, queries, _) = site.shape(tables[0])[0], site.shape(parts[0])
    if rows < total:
        raise site.fault(f"its tables of angles have {rows} rows for {total} tokens")
    positions = site.emit("Add", site.reshape(starts, [batch, 1]), np.arange(queries))
    cosines, sines = (site.emit("Gather", table, positions) for table in tables)
    is_interleaved = bool(site.attributes.get("rotary_interleaved"))
    return [rotated(site, x, cosines, sines, is_interleaved) for x in parts]


def group_query_attention(site: Site) -> None:
    site.refuse_all_but(
        *("do_rotary", "kv_num_heads", "local_window_size", "num_heads", "rotary_interleaved"),
        *("scale", "softcap"),
        causal=[1],
        k_quant_type=[b"NONE"],
        v_quant_type=[b"NONE"],
        kv_cache_bit_width=[0],
        qk_output=[0],
        sliding_window_cache=[0],
        smooth_softmax=[-1, 0],
    )
    site.refuse_inputs_from(11, "sinks, scales, norms or query lengths among its inputs")
    if site.input(9):
        raise site.refusal("position_ids")
    query, key, value = _grouped_heads(site)
    queries = site.shape(query)[2]
    if site.shape(key)[2] != queries:
        raise site.refusal("more or fewer new keys than queries")
    capacity = site.shape(site.input(3))[2] if site.input(3) else 0
    total = _total_length(site, queries, capacity)
    # Only a first prompt may be shorter than its queries: padding then follows it.
    is_prompt = total == queries
    site.check_indices(5, 0 if is_prompt else queries - 1, min(total, capacity + queries) - 1)
    counts = site.emit("Add", site.as_int64(site.input(5)), np.int64(1))
    starts = _past_lengths(site, counts, queries)
    if site.attributes.get("do_rotary"):
        query, key = _turned_by_position(site, [query, key], starts, total)
    length = max(total, capacity)
    key = _cache_with(site, site.input(3), key, starts, length)
    value = _cache_with(site, site.input(4), value, starts, length)
    seen_key, seen_value = (site.slice(x, 2, 0, total) for x in (key, value))
    window = site.attributes.get("local_window_size", -1)
    if window == 0:
        raise site.refusal("a window of 0")
    biases = [site.input(10)] if site.input(10) else []
    biases.append(band_bias(site, query, seen_key, starts, max(window - 1, -1), after=0))
    if is_prompt:
        biases.append(bias_of(site, are_first_keys(site, seen_key, counts)))
    done = attend(
        site, query, seen_key, seen_value, biases, may_see_nothing=is_prompt and window > 0
    )
    site.finish_all(merged_heads(site, done.result), key, value)
