"""Convolution, pooling, normalisation and attention."""

from typing import Any

from ..placements import SUM
from ..signature import Call, Chosen, Operand, Signature, labelled, local_size, rule
from .reduction import along


@rule("convolution convolution_backward")
def _convolution(call: Call) -> Signature:
    """Windows cross the cuts of a spatial dim, so only samples and output channels are sharded."""
    made = "channels" if call.groups == 1 else None
    weight, output = [None, made] if call.transposed else [made], ["batch", made]
    inputs: dict = {call.input: ["batch"], call.weight: weight, call.get("bias"): [made]}
    if call.name == "convolution":
        return labelled(call, inputs, [output], keeps_order=call.input.is_channels_last)
    inputs[call.grad_output] = output
    signature = labelled(call, inputs, [["batch"], weight, [made]], reduce=SUM)
    if call.bias_sizes:
        signature.local_arguments = lambda chosen: {
            "bias_sizes": [chosen.inputs[call.grad_output].local_shape[1]]
        }
    return signature


def _leading(call: Call, count: int, **fields: Any) -> Signature:
    """The first `count` dims of every input and output go together."""
    labels = list(range(count))
    inputs = {tensor: labels[: tensor.ndim] for tensor in call.tensors}
    return labelled(call, inputs, [labels], **fields)


_SPATIAL = """
    avg_pool{}d _adaptive_avg_pool{}d adaptive_max_pool{}d max_pool{}d_with_indices max_unpool{}d
    reflection_pad{}d replication_pad{}d upsample_nearest{}d _upsample_nearest_exact{}d
    upsample_linear{}d upsample_bilinear{}d upsample_trilinear{}d upsample_bicubic{}d
    _upsample_bilinear{}d_aa _upsample_bicubic{}d_aa
"""

for _dims in (1, 2, 3):
    _names = [name.format(_dims) for name in _SPATIAL.split()]

    @rule(" ".join(f"{name} {name}_backward" for name in _names))
    def _per_channel(call: Call, dims: int = _dims) -> Signature:
        first = call.tensors[0]
        sized = {"meta": True, "local_arguments": local_size("input_size")}
        fields = sized if "input_size" in call.arguments else {}
        return _leading(call, first.ndim - dims, keeps_order=first.is_channels_last, **fields)


@rule("""
    grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward
""")
def _per_sample(call: Call) -> Signature:
    return _leading(call, 1)


@rule("channel_shuffle")
def _channel_shuffle(call: Call) -> Signature:
    return along(call, 1)


@rule("pixel_shuffle pixel_unshuffle im2col col2im")
def _per_image(call: Call) -> Signature:
    return _leading(call, call.self.ndim - (2 if call.name == "col2im" else 3))


@rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(call: Call) -> Signature:
    rows = list(range(call.input.ndim - len(call.normalized_shape)))
    inputs = {call.get(name): rows for name in ("input", "grad_out", "mean", "rstd")}
    outputs = [rows, [], []] if call.name.endswith("backward") else [rows]
    return labelled(call, inputs, outputs, reduce=SUM)


@rule("native_group_norm native_group_norm_backward")
def _group_norm(call: Call) -> Signature:
    inputs = {call.get(name): [0] for name in ("input", "grad_out", "mean", "rstd")}
    outputs: list = [[0], [], []] if call.name.endswith("backward") else [[0]]

    def local_arguments(chosen: Chosen) -> dict[str, Any]:
        return {"N": chosen.inputs[call.input].local_shape[0]}

    return labelled(call, inputs, outputs, reduce=SUM, local_arguments=local_arguments)


def attention(call: Call, query: Operand, mask: Operand | None) -> dict[Any, list]:
    """Labels for the batch dims and heads, which every input has or broadcasts over."""
    labels = query.labels(-2, -1)
    inputs = {t: labels[: t.ndim] for t in call.tensors if t is not mask}
    if mask is not None:
        inputs[mask] = mask.broadcast(query.shape, labels)
    return inputs


@rule("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
""")
def _flash_attention(call: Call) -> Signature:
    inputs = attention(call, call.query, call.attn_mask)
    return labelled(call, inputs, [inputs[call.query][:2]], keeps_order=True)
