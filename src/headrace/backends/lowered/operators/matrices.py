"""Matrix products."""

from torch import Tensor

from headrace.backends.lowered import products
from headrace.backends.lowered.operators.activations import activate, fast_gelu
from headrace.backends.lowered.operators.table import lowers
from headrace.backends.lowered.run import Run, require


@lowers("MatMul")
def matmul(run: Run, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bias is that of an Add which followed."""
    if a.is_floating_point():
        return products.matmul(a, b, bias)
    # CUDA has no product of integer matrices.
    rows, columns = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    require(rows.shape[-1] == columns.shape[-2], "the inner sizes differ")
    result = (rows.unsqueeze(-1) * columns.unsqueeze(-3)).sum(-2, dtype=a.dtype)
    result = result.squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])
    return result if bias is None else result + bias


@lowers("Gemm", "com.microsoft.FusedGemm")
def gemm(
    run: Run,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    require(a.ndim == b.ndim == 2, "it needs two matrices")
    a, b = a.t() if transA else a, b.t() if transB else b
    c = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if alpha == 1:
        result = matmul(run, a, b, c)
    else:
        result = matmul(run, a, b) * alpha if c is None else c.add(matmul(run, a, b), alpha=alpha)
    require(result.shape == (a.shape[0], b.shape[1]), "the bias has the wrong shape")
    parameters = [each for each in (activation_alpha, activation_beta, activation_gamma) if each is not None]
    return activate(run, result.to(a.dtype), activation, parameters)


@lowers("com.microsoft.GemmFastGelu")
def gemm_gelu(run: Run, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(run, products.matmul(a, b, bias))


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    run: Run,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if transBatchA else a, b.movedim(0, -2) if transBatchB else b
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB and b.ndim > 1 else b
    return products.matmul(a if alpha == 1 else a * alpha, b, bias)  # scaled after, a half product might overflow
