"""Flat ranges of a tensor that need not be contiguous."""

from torch import Tensor


class MemoryOrder:
    """The order in which a tensor's elements lie in memory, such as channels last.

    State takes the order of its parameter: fused kernels walk both as flat memory.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.strides = tensor.shape, tensor.stride()
        self._dims = sorted(range(tensor.ndim), key=lambda dim: -self.strides[dim])
        self._inverse = [self._dims.index(dim) for dim in range(tensor.ndim)]
        self._sorted_shape = [tensor.shape[dim] for dim in self._dims]
        self.is_dense = tensor.permute(self._dims).is_contiguous()
        self.is_row_major = tensor.is_contiguous()

    def unflatten(self, flat: Tensor) -> Tensor:
        return flat.view(self._sorted_shape).permute(self._inverse)

    def elements(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        """A flat range of `tensor`: a view if it is in this order, else a copy of some rows."""
        if self.is_dense and tensor.stride() == self.strides:
            return tensor.as_strided((stop - start,), (1,), tensor.storage_offset() + start)
        rows = tensor.permute(self._dims)
        width = rows.numel() // len(rows)
        first = start // width
        flat = rows[first : -(-stop // width)].reshape(-1)
        return flat[start - first * width : stop - first * width]
