"""The usual ways to keep each op finite."""

from __future__ import annotations

import re

_AT_ZERO = "Keep its input above 0, as with `.clamp(min=1e-12)` or by adding a small number."
_BY_OP = (
    (
        r"exp|exp2|expm1|cosh|sinh",
        "Stay in logs, with `log_softmax`, `logsumexp` or `softplus`, or subtract "
        "the maximum first.",
    ),
    (
        r"log|log2|log10|log1p|xlogy",
        f"{_AT_ZERO} After a softmax or a sigmoid, use `log_softmax` or `logsigmoid`.",
    ),
    (r"sqrt|rsqrt|r?pow|float_power", _AT_ZERO),
    (
        r"r?(true)?div|true_divide|reciprocal",
        "Keep the divisor away from 0, as by adding a small number to it.",
    ),
    (
        r"acos|asin|atanh|arccos|arcsin|arctanh",
        "Clamp its input just inside the range, as with `.clamp(-1 + 1e-6, 1 - 1e-6)`.",
    ),
    (
        r"std|var|std_mean|var_mean",
        "It needs two or more elements that differ. Use `(x.var(correction=0) + eps).sqrt()`.",
    ),
    (
        r"atan2|hypot|norm|cdist|angle",
        "Keep its inputs away from the origin, as by adding a small number.",
    ),
    (
        r"mean|nanmean|cross_entropy|nll_loss",
        "Check that there is something to average: no empty selection, and not only "
        "ignored targets.",
    ),
    (
        r"(linalg_)?(svd|eigh?|qr|cholesky|inv|det|logdet|slogdet)",
        "Keep the matrix well conditioned, with distinct eigenvalues, as by adding a "
        "small diagonal.",
    ),
    (
        r"to|half|type|type_as",
        "The values are past the range of the new dtype. Scale them, or use bfloat16.",
    ),
)
_FROM_A_MASK = (
    "Leave each row at least one unmasked entry, and no target masked. Or mask with "
    "`torch.finfo(dtype).min` instead of an infinity."
)
_IN_GENERAL = "Keep its inputs in the range where it is finite, or compute it in a wider dtype."
_MASKING_IS_TOO_LATE = (
    " Guard the input itself: a `where` or a mask on the result still multiplies this "
    "derivative by 0."
)


def remedy_for(op_name: str, is_in_backward: bool, is_from_mask: bool) -> str:
    if is_from_mask:
        return _FROM_A_MASK
    name = op_name.strip("_")
    advice = next((text for names, text in _BY_OP if re.fullmatch(names, name)), _IN_GENERAL)
    return advice + (_MASKING_IS_TOO_LATE if is_in_backward else "")
