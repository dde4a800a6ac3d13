"""The phrases by which torch's errors are recognised. Tests provoke each from torch itself."""

from __future__ import annotations

import re
from enum import Enum
from typing import NamedTuple


class StaleVersion(NamedTuple):
    shape: tuple[int, ...]
    found: int
    expected: int


_STALE = re.compile(
    r"modified by an inplace operation: \[.*?\[(?P<shape>[\d, ]*)\]\].*?"
    r"is at version (?P<found>\d+); expected version (?P<expected>\d+)"
)


def stale_version(message: str) -> StaleVersion | None:
    match = _STALE.search(message)
    if match is None:
        return None
    shape = tuple(map(int, re.findall(r"\d+", match["shape"])))
    return StaleVersion(shape, int(match["found"]), int(match["expected"]))


def without_script_traceback(message: str) -> str:
    """TorchScript's interpreter puts its own traceback before an error's words."""
    _, is_scripted, rest = message.rpartition("<--- HERE\n")
    words = re.search(r"^[\w.]+: (.*)", rest, re.MULTILINE | re.DOTALL) if is_scripted else None
    return words[1] if words else message


class Refusal(Enum):
    """Why autograd refuses a write. Each value is a pattern; the first that matches wins."""

    VIEW_OF_LEAF = r"a view of a leaf Variable that requires grad"
    LEAF = r"a leaf Variable that requires grad (is being|has been) used in an in-place"
    OUT_ARGUMENT = r"functions with out=\.\.\. arguments don't support automatic differentiation"
    ONE_OF_SEVERAL_VIEWS = r"modified inplace.*function that returns multiple views"
    CUSTOM_FUNCTION_VIEW = r"modified inplace.*view was created inside a custom Function"
    NO_GRAD_VIEW = r"A view was created in no_grad mode and"
    INFERENCE_VIEW = r"A view was created in inference mode and"


def refusal(message: str) -> Refusal | None:
    return next((kind for kind in Refusal if re.search(kind.value, message, re.DOTALL)), None)


def refuses_an_earlier_write(message: str) -> bool:
    """The refusal came when the view was next used, not at the write."""
    return "its base or another view of its base has been modified inplace" in message


class LayoutNeed(Enum):
    """What an op needs of a tensor's strides."""

    VIEWABLE = (
        r"view size is not compatible with input tensor's size and stride|Cannot view a tensor"
    )
    NO_OVERLAP = r"more than one element of the written-to tensor refers to a single memory"
    DENSE_LAST_DIMENSION = r"last dimension with stride 1|stride\(-1\) must be 1"
    CONTIGUOUS = r"(must|needs? to|has to|expected to|should) be contiguous|is not contiguous"


def layout_need(message: str) -> LayoutNeed | None:
    return next((need for need in LayoutNeed if re.search(need.value, message)), None)


def refused_for_its_layout(message: str) -> str | None:
    """What may be the name of the argument."""
    match = re.search(r"(\w+)'?(?: tensor)? (?:is not|must be|has to be) contiguous", message)
    return match[1] if match else None


# Every CUDA error can end in advice on "device-side assertions", so the last word matters.
_ASSERTED = "device-side assert triggered"
_DEVICE_FAULT = re.compile(
    rf"{_ASSERTED}|illegal memory access|misaligned address|unspecified launch failure"
    r"|illegal instruction|invalid program counter|hardware stack error|launch timed out"
    r"|not supported on global/shared address space|uncorrectable (ECC|NVLink) error"
    r"|CU[A-Z]+_(STATUS_)?(EXEC(UTION)?_FAILED|NOT_INITIALIZED|INTERNAL_ERROR|MAPPING_ERROR)"
    r"(?!_(HOST|DEVICE)_ALLOCATION_FAILED)"
)


def is_device_fault(message: str) -> bool:
    """A kernel failed, perhaps long before the call that reports it."""
    return _DEVICE_FAULT.search(message) is not None


def is_a_kernels_assertion(message: str) -> bool:
    return _ASSERTED in message


def is_from_a_device_library(message: str) -> bool:
    return re.search(r"CU[A-Z]+_STATUS_|CUFFT_|cuDNN|unable to find an engine", message) is not None


def refuses_a_plain_tensor(message: str) -> bool:
    return re.match(r"cannot assign '[\w.]*Tensor' as parameter", message) is not None


def refuses_to_export_a_graph(message: str) -> bool:
    return "Can't call numpy() on Tensor that requires grad" in message


def has_other_parameters(message: str) -> bool:
    """Python's own words for a call with too many or too few arguments."""
    return "positional argument" in message


def may_be_about_dtypes(message: str) -> bool:
    return "type" in message.lower()


def may_be_about_devices(message: str) -> bool:
    """Some name only the tensors' types, as in `torch.cuda.FloatTensor` or `MPSFloatType`."""
    pattern = r"device|\b(cpu|gpu|cuda|mps|xpu|is_cuda)\b|Input type \([\w.]+(Tensor|Type)\)"
    return re.search(pattern, message, re.IGNORECASE) is not None


_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|\bout of memory\b|std::bad_alloc"
    r"|_ALLOC(ATION)?_FAILED|^Invalid buffer size"
)
_SIZE = r"(?P<number>[\d.]+) (?P<unit>bytes|[KMG]i?B)"
_UNITS = {"b": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def is_out_of_memory(message: str) -> bool:
    return _OUT_OF_MEMORY.search(message) is not None


class Shortage(NamedTuple):
    """What an allocator said as it refused. None for what it left unsaid."""

    device: str | None
    requested: int | None
    capacity: int | None
    free: int | None
    allocated: int | None = None
    in_reserve: int | None = None
    """Reserved and not allocated, if the allocator suggests a setting that could make use of it."""
    allowed: int | None = None
    """What `set_per_process_memory_fraction` leaves this process."""
    own: int | None = None
    """All that this process has on the device, in tensors or not."""


def shortage(message: str) -> Shortage:
    def size(pattern: str) -> int | None:
        match = re.search(pattern.replace("SIZE", _SIZE), message)
        return round(float(match["number"]) * _UNITS[match["unit"][0]]) if match else None

    backend = re.search(r"\b(CUDA|HIP|XPU|MPS)\b", message)
    index = re.search(r"\bGPU (\d+)", message)
    device = "cpu" if "DefaultCPUAllocator" in message else None
    if backend:
        device = backend[1].lower().replace("hip", "cuda") + (f":{index[1]}" if index else "")
    return Shortage(
        device,
        size(r"(?:[Tt]ried to allocate|Requested(?: size)? *:|Invalid buffer size:) SIZE"),
        size(r"total capaci?ty of SIZE"),
        size(r"of which SIZE is free"),
        size(r"SIZE is allocated by PyTorch"),
        size(r"(?s)SIZE is reserved by PyTorch but unallocated.*try setting"),
        size(r"SIZE allowed"),
        size(r"this process has SIZE memory in use"),
    )


def unreduced_indices(message: str) -> tuple[list[int], bool] | None:
    """The parameters that DDP still waits for, and whether those are all."""
    if "Expected to have finished reduction" not in message:
        return None
    match = re.search(r"indices which did not receive grad for rank \d+:([\d ]*)(\.\.\.)?", message)
    return (list(map(int, match[1].split())), not match[2]) if match else ([], True)


def index_marked_twice(message: str) -> int | None:
    match = re.search(r"Parameter at index (\d+) .*marked as ready twice", message)
    return int(match[1]) if match else None


def has_lost_a_peer(message: str) -> bool:
    is_gloos = "gloo" in message.lower() and re.search(r"by peer|Broken pipe", message)
    return bool(is_gloos) or "ncclRemoteError" in message


def is_freed_graph(message: str) -> bool:
    return "Trying to backward through the graph a second time" in message


def lacks_a_graph(message: str) -> bool:
    return "does not require grad and does not have a grad_fn" in message


def is_a_checkpoint_without_a_graph(message: str) -> bool:
    return "none of output has requires_grad=True" in message


def needs_a_scalar(message: str) -> bool:
    return "grad can be implicitly created only for scalar outputs" in message


def op_without_formula(message: str) -> str | None:
    """The `torch.library` op that backward came to."""
    match = re.search(r"backward through (\S+) but no autograd formula was registered", message)
    return match[1].removesuffix(".default") if match else None


def words_about_settings(message: str) -> str:
    """The complaint, with torch's short names spelled out. Empty if it is about the data too."""
    complaint = message.partition("\n")[0]
    data = r"input|tensor|shape|target|weight|out of range|type|device|dim\b|(output|batch) size"
    if re.search(data, complaint, re.IGNORECASE):
        return ""
    return re.sub(r"\bdivisor\b", "divisor_override", re.sub(r"\bpad\b", "padding", complaint))


def is_a_number_out_of_range(message: str) -> bool:
    return "without overflow" in message


def wants_integer_indices(message: str) -> bool:
    if '_index" not implemented for' in message:  # A kernel of CUDA's, by its name.
        return True
    wanted = re.split(r"\bbut\b|\bgot\b|not implemented for", message)[0]
    return re.search(r"\b(long|longtensor|int64)\b", wanted, re.IGNORECASE) is not None


def dtype_not_unscaled(message: str) -> str | None:
    if re.search(r"check_and_unscale\w*\" not implemented for 'BFloat16'", message):
        return "bfloat16"
    return "float16" if "Attempting to unscale FP16 gradients" in message else None


def argument_with_no_derivative(message: str) -> str | None:
    match = re.search(r"is not differentiable with respect to argument '(\w+)'", message)
    return match[1] if match else None


def needs_a_whole_pass(message: str) -> bool:
    return "checkpoint is incompatible with .grad()" in message


def rejects_a_hooks_result(message: str) -> bool:
    return (
        re.match(r"hook '.*' has changed the|expected Variable, but hook returned", message)
        is not None
    )


def is_from_a_data_loaders_worker(message: str) -> bool:
    return "in DataLoader worker process" in message


def type_with_no_backward(message: str) -> str | None:
    match = re.match(r"'([\w.]+)' object has no attribute 'backward'", message)
    return match[1] if match else None


def has_no_parameters(message: str) -> bool:
    return "optimizer got an empty parameter list" in message


def refuses_a_hook(message: str) -> bool:
    pattern = r"cannot register a hook on a tensor that doesn't require|can't retain_grad on Tensor"
    return re.search(pattern, message) is not None


def refuses_a_copy(message: str) -> bool:
    return "(graph leaves) support the deepcopy protocol" in message


def refuses_to_send(message: str) -> bool:
    """To another process, as to a DataLoader's worker that is not forked."""
    return "refusing to serialize non-leaf tensor" in message


def may_be_about_a_mismatch(message: str) -> bool:
    """Of devices, dtypes or shapes."""
    return is_about_sizes(message) or re.search(r"device|dtype|scalar type", message) is not None


def is_about_sizes(message: str) -> bool:
    return re.search(r"size of tensor|shape", message) is not None


def has_nothing_to_unscale(message: str) -> bool:
    return "No inf checks were recorded" in message


def may_be_about_a_missing_grad(message: str) -> bool:
    """All but a scaler's are Python's words for any None, so they alone prove nothing."""
    return ("NoneType" in message and "not callable" not in message) or has_nothing_to_unscale(
        message
    )


def needs_an_rnn_in_training_mode(message: str) -> bool:
    return "RNN backward can only be called in training mode" in message


def wants_probabilities(message: str) -> bool:
    return "all elements of input should be between 0 and 1" in message


def wants_other_targets(message: str) -> bool:
    """`cross_entropy` takes a target of its input's shape for probabilities."""
    return "multi-target not supported" in message or "target with class probabilities" in message


def refused_state_shapes(message: str) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The one that an RNN wants, and the one that it was given."""
    match = re.search(r"Expected hidden(?:\[\d\])? size \((.*?)\), got \[(.*?)\]", message)
    if match is None:
        return None
    wanted, given = (tuple(map(int, re.findall(r"\d+", each))) for each in match.groups())
    return wanted, given


def outside_a_constraint(message: str) -> tuple[str, str, str] | None:
    """The distribution, its parameter or `value`, and the class of the constraint."""
    patterns = (
        r"Expected parameter (?P<name>\w+) .* distribution (?P<of>\w+).* constraint (?P<to>\w+)",
        r"Expected (?P<name>value) .* the support \((?P<to>\w+).* of the distribution (?P<of>\w+)",
    )
    message = message.replace("IndependentConstraint(", "")
    found = next(filter(None, (re.match(each, message, re.DOTALL) for each in patterns)), None)
    return (found["of"], found["name"], found["to"]) if found else None


def is_label_out_of_range(message: str) -> bool:
    return re.match(r"Target -?\d+ is out of bounds", message) is not None


def is_not_positive_definite(message: str) -> bool:
    return "not positive-definite" in message


def is_unused_input(message: str) -> bool:
    return "appears to not have been used in the graph" in message or bool(
        re.search(r"differentiated Tensors? .*does not require grad", message)
    )


def is_not_differentiable(message: str) -> bool:
    pattern = r"derivative for .* not implemented|differentiate twice|double backward"
    return re.search(pattern, message, re.IGNORECASE) is not None


def lacks_a_first_derivative(message: str) -> bool:
    match = re.search(r"derivative for (\S+) is not implemented", message)
    return bool(match and "backward" not in match[1])


def is_about_nonfinite(message: str) -> bool:
    pattern = r"\b(nans?|infs?)\b|non-?finite|between 0 and 1|not positive-definite"
    return re.search(pattern, message, re.IGNORECASE) is not None


def is_broadcast_into_smaller(message: str) -> bool:
    return "doesn't match the broadcast shape" in message


def is_anomaly(message: str) -> bool:
    return "returned nan values in its" in message


def refuses_an_inference_tensor(message: str) -> bool:
    pattern = (
        r"Inference tensors (cannot be saved for backward|do not track version counter)"
        r"|inference tensor outside InferenceMode"
    )
    return re.search(pattern, message) is not None


class TransformRefusal(Enum):
    """Why `torch.func` refuses a write. Each value is a pattern."""

    CAPTURED = r"attempted to call in-place operation .* that would mutate a captured Tensor"
    UNBATCHED = (
        r"vmap: .*\(self, \*extra_args\) is not possible|running_mean or running_var, which will be"
        r"|different inplace randomness on an unbatched tensor"
    )
    OUT_ARGUMENT = r"the fallback path doesn't work on out= or view ops"
    THROUGH_DATA = r"directly with `\.data` (under|inside)|Cannot set data on a functorch"
    NOT_FUNCTIONAL = r"mutating a non-functional tensor with a functional tensor"


def transform_refusal(message: str) -> TransformRefusal | None:
    return next((kind for kind in TransformRefusal if re.search(kind.value, message)), None)


_REJECTED_SIGNATURE = re.compile(
    r"(\w+)\(\)(?: received an invalid combination of arguments - got "
    r"|: argument '\w+' (?:\(position \d+\) )?must be .*, (?:not|but found) )"
)


def rejected_signature(message: str) -> str | None:
    """The function whose arguments did not fit, in the words of torch's argument parser."""
    match = _REJECTED_SIGNATURE.match(message)
    return match[1] if match else None
