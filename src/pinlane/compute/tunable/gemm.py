"""A GEMM's identity, in torch's TunableOp spelling and as row-major shapes."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

PLAIN = "GemmTunableOp"
WITH_BIAS = "GemmAndBiasTunableOp"
BATCHED = "GemmStridedBatchedTunableOp"
SCALED = "ScaledGemmTunableOp"

TYPE_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "BFloat16",
    torch.float16: "Half",
    torch.complex64: "c10::complex<float>",
    torch.complex128: "c10::complex<double>",
}
DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}

_OP = re.compile(rf"({PLAIN}|{WITH_BIAS}|{BATCHED}|{SCALED})_([\w:<>]+)_([NT]{{2}})")
_SIZE = r"_([1-9][0-9]{0,17}|\*)"  # from torch 2.15 on, "*" stands for a dynamic size
# Each release adds to what follows the sizes, such as `_act_GELU`. Only torch interprets that.
_VARIANT = r"((?:_[a-z]+_[\w:<>]+)?)"
_PARAMS = re.compile(rf"([ntc]{{2}}){_SIZE * 3}(?:_B{_SIZE})?_ld{_SIZE * 3}{_VARIANT}")


@dataclass(frozen=True)
class Operand:
    """A matrix, whose rows (columns if transposed) start `leading` elements apart."""

    rows: int
    columns: int
    transposed: bool
    leading: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Operand":
        """The layout in which BLAS gets the tensor's last two dimensions."""
        *_, rows, columns = tensor.shape
        *_, row_step, column_step = tensor.stride()
        if column_step == 1 and row_step >= columns:
            return cls(rows, columns, False, row_step)
        if row_step == 1 and column_step >= rows:
            return cls(rows, columns, True, column_step)
        # BLAS cannot address any other strides, so it is handed a contiguous copy.
        return cls(rows, columns, False, columns)

    @property
    def strides(self) -> tuple[int, int]:
        return (1, self.leading) if self.transposed else (self.leading, 1)

    @property
    def elements(self) -> int:
        """Elements from one matrix of a batch to the next."""
        inner, outer = (self.rows, self.columns) if self.transposed else (self.columns, self.rows)
        return outer * max(inner, self.leading)


@dataclass(frozen=True)
class Gemm:
    """`a @ b`. Two are equal when their `op` and `params` fields in a file are."""

    op: str
    params: str

    @classmethod
    def parse(cls, op: str, params: str) -> "Gemm":
        """Raises ValueError, with the reason, unless the fields describe a GEMM."""
        if not (op_match := _OP.fullmatch(op)):
            raise ValueError(f"{op!r} is not an operator such as {PLAIN}_float_TN")
        kind, _, transposes = op_match.groups()
        match = _PARAMS.fullmatch(params)
        if not match or bool(match[5]) != (kind == BATCHED):
            example = f"tn_64_32_16{'_B_8' if kind == BATCHED else ''}_ld_16_16_64"
            raise ValueError(f"{params!r} is not a list of sizes such as {example}")
        # On a GPU, "c" stands for a conjugate transpose.
        if match[1].replace("c", "t") != transposes.lower():
            raise ValueError(f"{op} and {params} disagree about what is transposed")
        return cls(op, params)

    @classmethod
    def of(cls, kind: str, a: Tensor, b: Tensor) -> "Gemm":
        """The GEMM that computes `a @ b`."""
        # The spelling is column-major, where a @ b is computed as b.T @ a.T: b comes first.
        left = Operand.of(a)
        right = Operand.of(b)
        transposes = "nt"[right.transposed] + "nt"[left.transposed]
        batch = f"_B_{a.shape[0]}" if kind == BATCHED else ""
        return cls(
            f"{kind}_{TYPE_NAMES[a.dtype]}_{transposes.upper()}",
            f"{transposes}_{right.columns}_{left.rows}_{left.columns}{batch}"
            f"_ld_{right.leading}_{left.leading}_{right.columns}",
        )

    @property
    def kind(self) -> str:
        return self.op.partition("_")[0]

    @property
    def type_name(self) -> str:
        return self.op.partition("_")[2].rpartition("_")[0]

    @property
    def is_dynamic(self) -> bool:
        """Whether it stands for GEMMs of many sizes. It then has no `batch` or `operands`."""
        return "*" in self.params

    @property
    def variant(self) -> str:
        """What follows the sizes: a GPU's fused activation, scaling or compute type."""
        return match[9] if (match := _PARAMS.fullmatch(self.params)) else ""

    @property
    def batch(self) -> int:
        return int(self.params.split("_")[5]) if self.kind == BATCHED else 1

    @property
    def operands(self) -> tuple[Operand, Operand]:
        """The layouts of `a` and `b`."""
        fields = self.params.split("_")
        n, m, k = map(int, fields[1:4])
        leading = fields[fields.index("ld") + 1 :]
        b_transposed, a_transposed = (letter != "n" for letter in fields[0])
        return (
            Operand(m, k, a_transposed, int(leading[1])),
            Operand(k, n, b_transposed, int(leading[0])),
        )

    @property
    def tuning_bytes(self) -> int:
        """A bound on the tensors that tuning holds at once: operands, two results, and copies."""
        a, b = self.operands
        itemsize = DTYPES.get(self.type_name, torch.float32).itemsize
        elements = self.batch * (a.elements + b.elements + 2 * a.rows * b.columns)
        return elements * (itemsize + max(itemsize, 4))

    def __str__(self) -> str:
        return f"{self.op},{self.params}"
