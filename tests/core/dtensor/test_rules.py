"""Every built-in rule goes through the public checker, forward and backward."""

import pytest
import torch
from torch.nn import functional as F

from hyper_parallel.core.dtensor import (
    Partial,
    Replicate,
    ReplicatedFallbackWarning,
    Shard,
    check_sharding,
    dispatch,
    register_sharding,
)
from hyper_parallel.core.dtensor.signature import rules
from hyper_parallel.testing import CommMode
from tests.core.dtensor.helpers import assert_whole, place, values

aten = torch.ops.aten
M, V, T = (5, 4), (4,), (2, 3, 4)
IMAGE, HEADS = (2, 2, 3, 4), (2, 4, 3, 2)


def indices(*rows):
    return torch.tensor(rows)


def batch_norm(x, weight, mean, variance, training):
    mean, variance = mean.detach().clone(), variance.detach().abs()
    return F.batch_norm(x, mean, variance, weight, weight * 2, training) + (mean * variance).sum()


# A function and its inputs: a shape stands for a float tensor, which gets a gradient.
CASES = {
    "linear_pointwise": (lambda a, b: (a + b) * 2 - b / 3 - a.clone().double().float(), M, V),
    "products": (lambda a, b: a * b / (b.abs() + 1), M, (5, 1)),
    "where": (lambda a, b, mask: torch.where(mask > 0, a, b).max(b), M, V, indices(0, 1, 1, 0)),
    "activations": (lambda a, w: F.logsigmoid(F.silu(a)) + F.prelu(a, w), M, V),
    "copy": (lambda a, b: a.clone().copy_(b) + a, M, V),
    "like": (lambda a: a + a.new_ones(M) + a.new_zeros(V) + torch.full_like(a, 2), M),
    "view_write": (lambda a: (b := a * 1, b[1].zero_())[0], M),
    "sums": (lambda a: a.sum(0) + a.mean(0) + a.nansum(0) + a.count_nonzero(), M),
    "prod": (lambda a: a.prod(1, keepdim=True), M),
    "extremes": (lambda a: a.amax(0) + a.min() + a.max(0).values + a.argmin(), M),
    "aminmax": (lambda a: a * torch.sub(*a.detach().aminmax(dim=0)), M),
    "logical": (lambda a: a * (a > 1).any(0) * (a > -1.5).all(1, keepdim=True), M),
    "norms": (lambda a: sum(a.norm(p, 0).norm(p) for p in (1, 2, 3, -1, torch.inf)), M),
    "statistics": (lambda a, b: a.var(0) + a.logsumexp(0) + a.dist(b) + a.median(0)[0], M, V),
    "scans": (lambda a: a.softmax(0) + a.log_softmax(1) + a.cumsum(0), M),
    "sorting": (lambda a: a.sort(0).values.topk(2).values, M),
    "reordering": (lambda a: a.flip(0).roll(1, 1).roll(2).renorm(2, 0, 1), M),
    "cross": (lambda a, b: torch.linalg.cross(a, b), (4, 3), (1, 3)),
    "item": (lambda a: a * a.sum().item(), V),
    "fft": (lambda a: torch.view_as_real(torch.fft.ihfft(a).resolve_conj()), M),
    "complex": (lambda a: torch.view_as_complex(a).conj().imag, (3, 2, 2)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2), (3,), M, (4, 3)),
    "baddbmm": (torch.baddbmm, (3, 1), T, (2, 4, 2)),
    "vectors": (lambda a, v: a.mv(v) + v.dot(v) + a[:4].trace(), M, V),
    "linear": (F.linear, T, M, (5,)),
    "matmul": (lambda a, b, v: a @ b @ v, (2, 1, 3, 4), (2, 4, 4), V),
    "einsum": (lambda a, b: torch.einsum("...ij,kj", a, b) + torch.einsum("ii", b[:4]), T, M),
    "linalg": (lambda a: torch.linalg.inv(a @ a.mT / 9 + a.new_ones(2, 3).diag_embed()), T),
    "solve": (lambda a, b: torch.linalg.solve(a.diag_embed() + 3, b), (4, 2), (4, 2)),
    "reshape": (lambda a: a.view(2, 3, 1, 4).flatten(0, 1).reshape(-1), (6, 4)),
    "view_dtype": (lambda a: a * a.detach().round().view(torch.int32).sign(), M),
    "permute": (lambda a: torch.alias_copy(a).permute(2, 0, 1).transpose(0, 1)[0].t(), T),
    "expand": (lambda a: a.unsqueeze(0).expand(2, -1, 3, 4).repeat(1, 2, 1, 1), (2, 1, 4)),
    "squeeze": (lambda a: a.squeeze(1) + torch.squeeze_copy(a), (3, 1, 2)),
    "slices": (lambda a: a[:, 1:].split(2)[1].unbind(1)[0], M),
    "windows": (lambda a: a.diagonal(0, 0, 2).unfold(0, 2, 1), T),
    "view_scatter": (lambda a, b: a.select_scatter(b, 0, 1).slice_scatter(b[None], 0, 4), M, V),
    "join": (lambda a, b: torch.stack([torch.cat([a, b]), torch.cat([b, a])], 1), M, (2, 4)),
    "triangles": (lambda a: F.pad(a.tril(1) + a.triu(), (1, 0)), M),
    "as_strided": (lambda a: a.as_strided((2, 2), (3, 1), 2), M),
    "embedding": (lambda a, at: F.embedding(at, a, 1), M, indices([4, 1, 0], [1, 4, 2])),
    "embedding_by_frequency": (
        lambda a, at: F.embedding(at, a, scale_grad_by_freq=True),
        M,
        indices(4, 1, 4),
    ),
    "index_select": (lambda a, at: a.index_select(1, at), M, indices(3, 0, 3)),
    "gather": (lambda a, at: a.gather(0, at), (5, 2), indices([4, 1], [0, 1], [4, 3])),
    "scatter": (lambda a, at, b: a.scatter_add(0, at, b), (5, 2), indices([4, 1], [4, 3]), (2, 2)),
    "index_add": (lambda a, at, b: a.index_add(0, at, b), M, indices(3, 3), (2, 4)),
    "index": (lambda a, at: a[at, :, at] + a[:, at].sum(), T, indices(1, 0, 1)),
    "index_put": (lambda a, at, b: a.index_put((at,), b, True), M, indices(3, 3), V),
    "mask": (lambda a, at: a[at > 0], M, indices(0, 1, 1, 0, 1)),
    "searches": (
        lambda a, edges: (
            a * torch.bucketize(a, edges) * torch.searchsorted(edges, a)
            + torch.isin(edges, edges[1:])
            + a.detach().histc(4, -1, 1)
        ),
        M,
        indices(-2.0, -1.0, 0.0, 1.0),
    ),
    "conv": (F.conv2d, IMAGE, (3, 2, 2, 2), (3,)),
    "conv_transpose": (F.conv_transpose1d, T, (3, 2, 2), (2,)),
    "grouped_conv": (lambda x, w: F.conv2d(x, w, groups=2), IMAGE, (2, 1, 2, 2)),
    "pools": (lambda x: F.max_pool2d(F.interpolate(x, scale_factor=2.0), 3), IMAGE),
    "pool1d": (lambda x: F.pad(x, (1, 1), "reflect"), T),
    "pool3d": (lambda x: F.avg_pool3d(x, 2), IMAGE),
    "images": (lambda x: F.unfold(F.channel_shuffle(x, 2), 2), IMAGE),
    "grid_sample": (
        lambda x, at: F.grid_sample(x, at / 3, align_corners=True),
        IMAGE,
        (2, 1, 3, 2),
    ),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, V, w, b) + F.rms_norm(x, V, w), T, V, V),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), IMAGE, (2,)),
    "batch_norm": (lambda *args: batch_norm(*args, True), T, (3,), *[indices(1.0, 2.0, 3.0)] * 2),
    "batch_norm_eval": (
        lambda *args: batch_norm(*args, False),
        T,
        (3,),
        *[indices(1.0, 2.0, 3.0)] * 2,
    ),
    "attention": (
        F.scaled_dot_product_attention,
        HEADS,
        HEADS,
        (2, 4, 3, 3),
        indices([[True] * 3]),
    ),
    "grouped_attention": (
        lambda q, kv: F.scaled_dot_product_attention(q, kv, kv * 2, enable_gqa=True),
        HEADS,
        (2, 2, 3, 2),
    ),
    "flash_attention": (
        lambda q, k: aten._scaled_dot_product_flash_attention_for_cpu(q.cpu(), k.cpu(), k.cpu())[0],
        HEADS,
        HEADS,
    ),
    "elementwise_losses": (
        lambda a, b: F.mse_loss(a, b.cos()) + F.huber_loss(a, b.sin(), reduction="sum"),
        M,
        M,
    ),
    "nll_loss": (
        lambda a, at: sum(F.nll_loss(a, at, ignore_index=1, reduction=r) for r in ("none", "mean")),
        M,
        indices(3, 1, 0, 2, 1),
    ),
    "nll_loss2d": (F.cross_entropy, T, indices([2, 1, 0, 2], [0, 0, 1, 2])),
    "random": (
        lambda a: (
            torch.native_dropout(a, 0.5, True)[0]
            + torch.rand_like(a).normal_().sigmoid().bernoulli()
        ),
        M,
    ),
}


def with_gradients(function, differentiable):
    def run(cotangent, *inputs):
        leaves = [
            t.requires_grad_() for t, wanted in zip(inputs, differentiable, strict=True) if wanted
        ]
        result = function(*inputs)
        return result, torch.autograd.grad(result, leaves, cotangent)

    return run


def check(world, mesh, name, trials):
    function, *inputs = CASES[name]
    shapes = [isinstance(given, tuple) for given in inputs]
    tensors = [
        (values(world, *given) + index / 64 if is_shape else given.to(world.device))
        for index, (given, is_shape) in enumerate(zip(inputs, shapes, strict=True))
    ]
    result = function(*tensors)
    cotangent = values(world, *result.shape).to(result)
    run = with_gradients(function, shapes)
    run.__name__ = name
    options = {"max_trials": trials, "rtol": 1e-4, "atol": 1e-4}
    assert check_sharding(run, cotangent, *tensors, device_mesh=mesh, **options)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore::hyper_parallel.core.dtensor.ReplicatedFallbackWarning")
def test_every_rule_on_one_axis(world, monkeypatch):
    used, make_plan = set(), dispatch._make_plan
    monkeypatch.setattr(
        dispatch, "_make_plan", lambda *args: (used.add(args[1]), make_plan(*args))[1]
    )
    dispatch.forget_plans()
    mesh = world.mesh(x=3)
    for name in CASES:
        check(world, mesh, name, trials=8)
    codes = {rule.__code__ for rule in used if rule}
    assert not {name for name, rule in rules.items() if rule.__code__ not in codes}


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore::hyper_parallel.core.dtensor.ReplicatedFallbackWarning")
def test_every_rule_on_two_axes(world):
    mesh = world.mesh(a=2, b=2)
    for name in CASES:
        check(world, mesh, name, trials=2)


@torch.library.custom_op("hyper_parallel_tests::row_peaks", mutates_args=())
def row_peaks(x: torch.Tensor, scale: float) -> torch.Tensor:
    return x.abs().amax(1) * scale


row_peaks.register_fake(lambda x, scale: x.new_empty(x.shape[0]))
ROW_PEAKS = torch.ops.hyper_parallel_tests.row_peaks


@pytest.fixture
def no_user_rules():
    yield
    dispatch.user_rules.pop(ROW_PEAKS.default, None)
    dispatch.forget_plans()
    dispatch._warn_once.cache_clear()


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("no_user_rules")
def test_an_operator_runs_replicated_until_it_has_a_rule(world, recwarn):
    mesh, whole = world.mesh(x=3), values(world, 4, 3)
    x = place(whole, mesh, Shard(0))
    for scale in (2.0, 3.0):
        assert_whole(row_peaks(x, scale), row_peaks(whole, scale))
    assert [w.category for w in recwarn].count(ReplicatedFallbackWarning) == 1
    register_sharding(ROW_PEAKS.default)(lambda x, scale: [([Shard(0)], [Shard(0), None])])
    with CommMode() as comm:
        result = row_peaks(x, 2.0)
    comm.assert_counts()
    assert_whole(result, row_peaks(whole, 2.0))
    assert check_sharding(row_peaks, whole, 2.0, device_mesh=mesh) == 6


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("no_user_rules")
@pytest.mark.parametrize(
    ("output", "given"),
    [
        (Partial(), Partial()),
        (Partial("max"), Partial("max")),
        (Partial(), Shard(1)),
        (Replicate(), Shard(1)),
    ],
    ids=str,
)
def test_the_checker_finds_a_wrong_rule(world, output, given):
    register_sharding(ROW_PEAKS)(lambda x, scale: [([output], [given, None])])
    with pytest.raises(AssertionError, match="wrong for inputs placed as") as error:
        check_sharding(row_peaks, values(world, 4, 3), 2.0, device_mesh=world.mesh(x=3))
    assert str(given) in str(error.value)


@torch.library.custom_op("hyper_parallel_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x.repeat_interleave(2, -1)


doubled.register_fake(lambda x: x.repeat_interleave(2, -1))
register_sharding(torch.ops.hyper_parallel_tests.doubled)(lambda x: [([Shard(-1)], [Shard(-1)])])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("length", "placement"), [(6, Shard(1)), (4, Replicate())], ids=str)
def test_a_rule_is_used_only_where_its_shards_line_up(world, length, placement):
    whole = values(world, 2, length)
    result = doubled(place(whole, world.mesh(x=3), Shard(1)))
    assert result.placements == (placement,)
    assert_whole(result, doubled(whole))


@pytest.mark.ranks(1)
@pytest.mark.usefixtures("no_user_rules")
def test_a_malformed_rule_is_refused(world):
    with pytest.raises(TypeError, match=r"torch\.ops"):
        register_sharding(torch.abs)
    register_sharding([ROW_PEAKS])(lambda x, scale: [([Shard(0)], [])])
    with pytest.raises(ValueError, match=r"row_peaks.*0 input"):
        row_peaks(place(values(world, 4, 3), world.mesh(x=1), Shard(0)), 2.0)
