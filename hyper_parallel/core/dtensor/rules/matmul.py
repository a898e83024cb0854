"""Products, and linear algebra on batches of matrices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..placements import SUM
from ..signature import Call, Operand, Signature, broadcast_shape, labelled, rule

_EQUATIONS = {
    "mm": "mk,kn->mn",
    "_int_mm": "mk,kn->mn",
    "bmm": "bmk,bkn->bmn",
    "mv": "mk,k->m",
    "dot": "k,k->",
    "vdot": "k,k->",
    "addmm": "mk,kn->mn",
    "baddbmm": "bmk,bkn->bmn",
    "addbmm": "bmk,bkn->mn",
    "addmv": "mk,k->m",
    "addr": "m,n->mn",
}


def product(
    call: Call, factors: Mapping[Operand, Sequence[Any]], output: Sequence[Any], bias: Any = None
) -> Signature:
    """`bias` plus a sum of products."""
    inputs = dict(factors)
    if bias is not None:
        sizes = {
            label: size
            for t, labels in factors.items()
            for label, size in zip(labels, t.shape, strict=False)
        }
        inputs[bias] = bias.broadcast([sizes.get(label, 1) for label in output], output)
    linear = [(factor, bias) for factor in factors]
    return labelled(call, inputs, [output], reduce=SUM, added=bias, linear=linear, takes_empty=True)


@rule(" ".join(_EQUATIONS))
def _product(call: Call) -> Signature | None:
    *factors, output = map(list, _EQUATIONS[call.name].replace("->", ",").split(","))
    labels = dict(zip(call.tensors[-2:], factors, strict=True))
    if any(tensor.ndim != len(names) for tensor, names in labels.items()):
        return None
    return product(call, labels, output, call.self if len(call.tensors) == 3 else None)


def batched(call: Call, inputs: Sequence[int], **fields: Any) -> Signature:
    """Each input ends in so many dims that stay whole. All outputs begin with the rest."""
    batches = {t: t.shape[: max(t.ndim - n, 0)] for t, n in zip(call.tensors, inputs, strict=False)}
    shape = broadcast_shape(batches.values())
    labels = {
        tensor: tensor.broadcast(
            [*shape, *tensor.shape[len(batch) :]],
            [*range(len(shape)), *[None] * (tensor.ndim - len(batch))],
        )
        for tensor, batch in batches.items()
    }
    # Outputs differ in which inputs' batches they have, so those must not be broadcast.
    if call.outputs > 1 and len(set(batches.values())) > 1:
        labels = {}
    return labelled(call, labels, [range(len(shape))], **fields)


for _name, _inputs in {
    "cholesky cholesky_inverse linalg_cholesky_ex linalg_inv_ex linalg_matrix_exp": [2],
    "linalg_lu_factor_ex linalg_ldl_factor_ex _linalg_det _linalg_slogdet geqrf linalg_lu": [2],
    "_linalg_eigvals linalg_qr _linalg_svd _linalg_eigh linalg_eig lu_unpack": [2, 1],
    "cholesky_solve linalg_solve_triangular triangular_solve _cdist_forward _euclidean_dist": [
        2,
        2,
    ],
    "linalg_householder_product ormqr linalg_lu_solve linalg_ldl_solve": [2, 1, 2],
    "linalg_pinv": [2, 0, 0],
    "_cdist_backward": [2, 2, 2, 2],
}.items():

    @rule(_name)
    def _linalg(call: Call, inputs: Sequence[int] = _inputs) -> Signature | None:
        # A factor that was not asked for comes back without the batch dims.
        wanted = ("compute_uv", "compute_v", "unpack_data", "unpack_pivots", "pivot")
        if not all(call.get(name, True) for name in wanted) or call.get("mode") == "r":
            return None
        return batched(call, inputs)


@rule("_linalg_solve_ex")
def _solve(call: Call) -> Signature | None:
    # torch tells a batch of vectors from a matrix by the shapes, which sharding could change.
    if call.A.ndim != call.B.ndim and call.B.shape != call.A.shape[:-1]:
        return None
    return batched(call, [2, 2 - call.A.ndim + call.B.ndim])


@rule("trace")
def _trace(call: Call) -> Callable | None:
    if call.self.ndim != 2:
        return None
    return lambda x: x.tril().triu().sum()
