"""DTensors inside the rest of torch."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
import torch.distributed.tensor as torch_dtensor
from torch import nn
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from hyper_parallel.core.dtensor import (
    DTensor,
    InnerShard,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    local_map,
)
from hyper_parallel.core.dtensor.layout import live_grids
from hyper_parallel.testing import CommMode, assert_parity
from tests.core.dtensor.helpers import assert_like_plain, assert_whole, place, terms, values

R, S0, S1 = Replicate(), Shard(0), Shard(1)


def shard_first_layer(name, module, mesh):
    if name == "0":
        for key, parameter in list(module.named_parameters()):
            setattr(module, key, nn.Parameter(distribute_tensor(parameter, mesh, [S0])))


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def models(world):
    reference = make_model().to(world.device)
    reference[0].bias = None
    model = distribute_module(
        copy.deepcopy(reference),
        world.mesh(x=-1),
        shard_first_layer,
        lambda module, args, mesh: place(args[0], mesh, S0),
        lambda module, output, mesh: output.full_tensor(),
    )
    return reference, model


@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.AdamW, amsgrad=True),
        functools.partial(torch.optim.SGD, momentum=0.9),
    ],
    ids=["adamw", "sgd"],
)
def test_optimizers_and_clipping(world, make, how):
    pair = models(world)
    optimizers = [make(model.parameters(), lr=0.05, **how) for model in pair]
    for step in range(3):
        for model, optimizer in zip(pair, optimizers, strict=True):
            optimizer.zero_grad()
            model(values(world, 5, 3) + step).cos().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=how.get("foreach"))
            optimizer.step()
    assert_parity(*pair, optimizers=optimizers, rtol=1e-4, atol=1e-5)


@pytest.mark.ranks(2)
def test_foreach_forms(world):
    mesh, whole = world.mesh(x=2), values(world, 3, 4)
    partial, total = terms(world, mesh, 3, 4)
    placed, plain = [place(whole, mesh, S0), partial, whole.clone()], [whole, total, whole]
    scalars = torch.tensor([1.0, 2.0, 3.0])
    for function in (
        lambda ts: torch._foreach_addcmul(ts, ts, ts, scalars),
        lambda ts: torch._foreach_add(ts, 1),
        lambda ts: torch._foreach_norm(ts, 3),
        lambda ts: torch._foreach_max(ts),
    ):
        *ours, last = function(placed)
        for actual, expected in zip([*ours, place(last, mesh, R)], function(plain), strict=True):
            assert_whole(actual, expected)
    with pytest.raises(RuntimeError, match="same number"):
        torch._foreach_add(placed, placed[:1])


@pytest.mark.ranks(2)
def test_grad_scaler_skips_the_step_on_every_rank(world):
    whole = values(world, 4)
    weight = nn.Parameter(place(whole, world.mesh(x=2), S0))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler(world.device.type)
    for overflow in (True, False):
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        if overflow and world.rank == 1:
            weight.grad.to_local()[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        assert_whole(weight.detach(), whole if overflow else whole - 1)


@pytest.mark.ranks(2)
def test_autocast_and_inference_mode(world):
    mesh, x, weight = world.mesh(x=2), values(world, 2, 3, 4), values(world, 5, 4)

    def layer(x, weight):
        with torch.autocast(world.device.type, torch.bfloat16):
            result = nn.functional.linear(x, weight)[0] + x[0] @ weight.t()
        assert result.dtype is torch.bfloat16
        return result.float()

    assert_like_plain(layer, mesh, (x, S1), (weight, R), rtol=2e-2, atol=5e-2)
    placed = place(x, mesh, S1), place(weight, mesh, R)
    with torch.inference_mode():
        for _ in range(2):
            assert_whole(layer(*placed).reshape(-1).square_(), layer(x, weight).reshape(-1) ** 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["reentrant", "whole", "selective", "grad"])
def test_activation_checkpointing(world, kind):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.aten.mm.default, torch.ops.aten.sin.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)

    def block(x, weight):
        return nn.functional.dropout(nn.functional.linear(x, weight).sin(), 0.5).softmax(0)

    def run(x, weight):
        torch.manual_seed(0)
        result = recompute(block, x, weight, **options)
        if kind == "grad":
            return torch.autograd.grad(result.square().sum(), x, create_graph=True)[0]
        return result

    assert_like_plain(run, world.mesh(x=2), (values(world, 3, 4), S0), (values(world, 5, 4), S1))


@pytest.mark.ranks(3)
def test_copies_and_conversions_of_a_module(world):
    reference, model = models(world)
    model[0].weight.tag = "kept"
    for each in (reference, model):
        each(values(world, 5, 3)).square().sum().backward()
    clone = copy.deepcopy(model)
    nn.init.zeros_(model[0].weight)
    assert isinstance(clone[0].weight, nn.Parameter) and clone[0].weight.tag == "kept"
    assert_parity(reference.double(), clone.double(), rtol=1e-5, atol=1e-6)
    clone[0].weight.data = clone[0].weight.data * 2
    assert_whole(clone[0].weight.detach(), reference[0].weight.detach() * 2)
    with pytest.raises(RuntimeError, match="leaf"):
        copy.deepcopy(clone[0].weight * 2)


@pytest.mark.ranks(3)
def test_initialising_from_the_meta_device(world):
    with torch.device("meta"), CommMode() as comm:
        model = make_model()
    with comm:
        distribute_module(model, world.mesh(x=3), shard_first_layer)
    comm.assert_counts()
    model.to_empty(device=world.device)
    reference = make_model().to(world.device)
    for each in (reference, model):
        torch.manual_seed(1)
        for layer in (each[0], each[1], each[3]):
            layer.reset_parameters()
    assert_parity(reference, model, rtol=0, atol=0)


@pytest.mark.ranks(4)
def test_torch_save(world):
    mesh, whole = world.mesh(dp=2, tp=2), values(world, 5, 3)
    state = [nn.Parameter(place(whole, mesh, InnerShard(0), S0)), place(whole, mesh["tp"], S1)]
    torch.save(state, world.tmp_path / f"{world.rank}.pt")
    torch.distributed.barrier()
    for forget_meshes in (False, True):
        if forget_meshes:
            live_grids.clear()
        loaded = torch.load(world.tmp_path / f"{world.rank}.pt", weights_only=True)
        assert isinstance(loaded[0], nn.Parameter) and loaded[0].requires_grad
        for old, new in zip(state, loaded, strict=True):
            assert_whole((new + old).detach(), whole * 2)
    with pytest.raises(RuntimeError, match="each rank's own file"):
        torch.load(world.tmp_path / f"{world.rank ^ 1}.pt")


@pytest.mark.ranks(2)
def test_loading_without_the_mesh_is_refused(world, monkeypatch):
    file = io.BytesIO()
    torch.save(place(values(world, 3), world.mesh(x=2), S0), file)
    monkeypatch.setattr("hyper_parallel.core.dtensor.saving.live_groups", dict)
    with pytest.raises(RuntimeError, match="make that mesh"):
        torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.ranks(4)
def test_distributed_checkpoint_under_another_sharding(world):
    square, line = world.mesh(dp=2, tp=2), world.mesh(x=4)
    wholes = {"a": values(world, 3, 5), "b": values(world, 1, 2), "c": values(world, 0, 2)}
    state = {name: place(whole, square, InnerShard(0), S0) for name, whole in wholes.items()}
    checkpoint.save(state, checkpoint_id=world.tmp_path)
    ours = {name: place(whole * 0, line, S1) for name, whole in wholes.items()}
    theirs = {"a": torch_dtensor.zeros(3, 5, device_mesh=line, placements=[torch_dtensor.Shard(0)])}
    for loaded in (ours, theirs):
        checkpoint.load(loaded, checkpoint_id=world.tmp_path)
        for name, tensor in loaded.items():
            assert torch.equal(tensor.full_tensor(), wholes[name])
    with pytest.raises(ValueError, match="Partial"):
        terms(world, line, 2)[0].__create_chunk_list__()


@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_async_save(world):
    whole = values(world, 3, 5)
    x = place(whole, world.mesh(x=1), S0)
    saving = checkpoint.async_save({"x": x}, checkpoint_id=world.tmp_path, no_dist=True)
    x.zero_()
    saving.result()
    checkpoint.load({"x": x}, checkpoint_id=world.tmp_path)
    assert_whole(x, whole)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [6, 4])
def test_local_map(world, rows):
    mesh, x, weight = world.mesh(x=3), values(world, rows, 2), values(world, 2, 3)
    layout = {"in_placements": ([S0], [R]), "in_grad_placements": ([S0], [Partial()])}
    product = local_map(out_placements=[S0], redistribute_inputs=True, **layout)(torch.mm)
    assert_like_plain(product, mesh, (x, S1), (weight, R), rtol=2e-2, atol=5e-2)
    placed = place(x, mesh, S0), place(weight, mesh, R)
    with CommMode() as comm:
        result, label = local_map(lambda a, b: (a @ b, "done"), ([S0], None))(*placed)
    comm.assert_counts(all_gather=rows % 3)
    assert isinstance(result, DTensor) and label == "done"
    with pytest.raises(ValueError, match="redistribute_inputs"):
        local_map(torch.mm, [S0], ([R], [R]))(*placed)
    with pytest.raises(ValueError, match="in_placements has 1 entries"):
        local_map(torch.mm, [S0], ([R],))(*placed)
    with pytest.raises(ValueError, match="output 0"):
        local_map(torch.mm, None)(*placed)


@pytest.mark.ranks(2)
def test_a_compiled_function(world):
    compiled = torch.compile(lambda x: (x @ x.t()).sin().sum(0), backend="aot_eager")
    assert_like_plain(compiled, world.mesh(x=2), (values(world, 3, 4), S0))


@pytest.mark.ranks(2)
def test_collectives_under_autocast_do_not_depend_on_earlier_calls(world):
    mesh, counts = world.mesh(x=2), []
    partial, weight = terms(world, mesh, 3, 7)[0], place(values(world, 7, 2), mesh, R)
    for enabled in (False, True, False, True):
        with torch.autocast(world.device.type, torch.bfloat16, enabled), CommMode() as comm:
            torch.mm(partial, weight)
        counts.append(comm.get_total_counts())
    assert counts == [0, 1, 0, 1]
