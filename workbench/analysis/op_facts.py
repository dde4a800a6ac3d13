"""The one table of what is known about torch's ops and autograd's nodes, by their names."""

from __future__ import annotations

import functools
import re


class Names(dict[str, bool]):
    """A set of names, given as patterns. `NAMES[name]` is as quick as a lookup in a dictionary.

    Its keys are only the names asked about so far, so do not use `in` on it or iterate over it.
    """

    def __init__(self, patterns: str) -> None:
        self._patterns = patterns

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Compiling them all would be a tenth of what `%load_ext` takes."""
        return re.compile("|".join(self._patterns.split()))

    def __missing__(self, name: str) -> bool:
        return self.setdefault(name, self._pattern.fullmatch(name) is not None)


def _with_any_underscores(names: str) -> Names:
    """For a fact that holds of `add`, `add_` and `__add__` alike."""
    return Names(f"_*({'|'.join(names.split())})_*")


# What the recorder does with a call.

QUERIES = Names("""
    shape size dim ndim ndimension numel nelement stride storage_offset dtype device layout
    requires_grad is_(leaf|cpu|cuda|meta|mps|xpu|sparse|nested|quantized|mkldnn|complex)
    is_(floating_point|contiguous|inference) element_size itemsize nbytes data_ptr untyped_storage
    get_device _version _base _is_view __len__ __hash__ _record_function_.*
""")
"""They make no tensor, change nothing and never warn, so they skip the recorder altogether."""
ATTRIBUTES = Names("_?grad set__?grad grad_fn _set_grad_enabled")
"""They read or set autograd's own state, and are no ops."""

PICKS_A_KERNEL = Names(r"""
    .*attention.* .*(batch|instance|rms)_norm (lstm|gru|rnn).* ctc_loss .*grid_sample.*
    affine_grid.* einsum conv.*
""")
"""A setting such as `torch.backends.cudnn.enabled` decides their nodes, or their strides."""

SHAPED_BY_ITS_OPERANDS = _with_any_underscores("""
    [ri]?(add|sub|mul|div|truediv|pow) neg abs square sqrt rsqrt exp log clamp matmul b?mm addmm
    linear relu gelu silu tanh sigmoid softmax log_softmax layer_norm sum mean cat stack
""")
"""If those are all floats, no value and no global setting decides the result's shape or dtype."""

# Writes.

IN_PLACE = Names(r"""
    .*[^_]_ __i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__
    __setitem__ set_data
""")
"""They write to their first argument."""
CHANGES_NO_VALUE = Names("(requires_grad|detach|share_memory|t|transpose|squeeze|unsqueeze)_")
UPDATES_RUNNING_STATISTICS = Names(".*(batch|instance)_norm")
WRITES_A_PART = Names("__setitem__ (index_|scatter|masked_|put_|fill_diagonal).*")
_FILLS = "(fill|constant|zero|copy|normal|(kaiming_)?uniform|random|bernoulli|exponential)_"
FILLS = Names(_FILLS)
"""They set every element of their first argument, whatever it held."""
OVERWRITES = Names(f"{_FILLS} _foreach_(copy|zero)_ __setitem__ set_data")
"""They do not read their first argument."""
COPIES_INTO = Names("(_foreach_)?copy_ module_load")
"""`load_state_dict` calls the last in place of `copy_` where it swaps tensors."""
TAKES_OTHER_MEMORY = Names("set_data set_")
"""They point their first argument at another storage, and leave its old one as it was."""
FILLS_WITH_ONE_NUMBER = Names("(_foreach_)?zero_ fill_ constant_")
FOREACH = Names("_foreach_.*")
"""Each of their results is computed from one item of each list."""
ZEROES = Names("(_foreach_)?zero_")
ZEROES_IF_GIVEN_0 = Names("(_foreach_)?mul_ __imul__ fill_ constant_")
ACCUMULATES = Names("add_ __iadd__ addmm_ addcmul_")
SCALES_IN_PLACE = Names(
    "(_foreach_)?(mul|div)_ __i(mul|div|truediv)__ _amp_foreach_non_finite_check_and_unscale_"
)
CLAMPS = Names("(_foreach_)?(clamp|clip)(_min|_max)?_?")
SKIPS_THE_VERSION = Names("data set_data _fused_.*")
"""Their writes, or writes to their result, move no version counter that a node checks."""
STARTS_A_VERSION_COUNTER = Names("data set_data")
"""Their result shares memory with a tensor, but not its version counter."""
SETS_REQUIRES_GRAD = Names("requires_grad_ set_requires_grad")
MAY_DROP_A_GRAPH = Names("requires_grad_ set_requires_grad detach_")
HAS_AN_IN_PLACE_TWIN = Names("""
    add sub mul div true_divide floor_divide remainder fmod pow neg abs square sqrt rsqrt exp expm1
    log log1p log2 sin cos tanh sigmoid relu reciprocal clamp clamp_min clamp_max clip lerp addcmul
    addcdiv addmm baddbmm masked_fill masked_scatter index_add index_copy index_fill index_put
    scatter scatter_add cumsum cumprod tril triu nan_to_num
""")
"""Each returns the values that its name with an underscore leaves in the tensor."""
CHANGES_VALUES = Names(r"""
    (__r?)?(add|sub|mul|div|truediv|pow|neg|eq)(__)? positive abs sqrt exp log lerp addc(mul|div)
    (clamp|clip)(_min|_max)? masked_(fill|scatter) index_(add|copy|fill|put) scatter(_add)? tril
    triu where nan_to_num renorm normalize (leaky_)?relu gelu silu elu tanh sigmoid (log_)?softmax
    dropout(\dd)?
""")
"""They give new values for a tensor, and a program has no other reason to call them."""
NEEDS_THE_TENSOR_ITSELF = Names("out running_mean running_var inputs")
"""These are arguments, for which a copy of the tensor would not do."""


def is_in_place_write(name: str) -> bool:
    """`requires_grad_` and `.data =` are `IN_PLACE` too, but leave the memory as it was."""
    return IN_PLACE[name] and name not in ("requires_grad_", "set_data")


# Aliases and layouts.

MAY_ALIAS = Names("""
    view view_as view_as_real view_as_complex reshape reshape_as flatten unflatten ravel squeeze
    unsqueeze t T mT H mH adjoint transpose permute movedim moveaxis swapaxes swapdims narrow select
    __getitem__ expand expand_as broadcast_to broadcast_tensors atleast_1d atleast_2d atleast_3d
    meshgrid as_strided unfold diagonal einsum split split_with_sizes tensor_split hsplit vsplit
    dsplit chunk unbind detach data requires_grad_ contiguous to type type_as float double half
    bfloat16 long int bool cpu cuda real imag conj resolve_conj resolve_neg positive sum_to_size
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout as_tensor asarray
    as_subclass from_numpy from_dlpack frombuffer set_ numpy data_ptr storage untyped_storage
    __array__ __dlpack__
""")
"""They may return the memory of their first tensor, if only for some arguments."""
RESHAPES = Names("view reshape flatten")
MAKES_A_GIVEN_SHAPE = Names("(new_)?(zeros|ones|full|empty) randn? randint arange")
FLATTENS_WEIGHTS = Names("_cudnn_rnn_flatten_weight")
"""On CUDA, it makes all the weights of an RNN parts of the one buffer that it returns."""
GIVES_SEVERAL_VIEWS = Names(".*(split|chunk|unbind)")
METADATA = Names("shape size ndim dim numel dtype device requires_grad is_cuda")
"""These are the common `QUERIES` whose result gives no way to reach the tensor's memory."""
ONLY_READS = Names("""
    sum mean max min norm abs exp log sqrt pow square softmax log_softmax sigmoid tanh relu clone
    matmul add sub mul div masked_fill argmax any all item tolist
""")
"""These are common methods that neither write to a tensor nor return its memory."""
CHOOSES_ITS_LAYOUT = Names("(lstm|gru|rnn_|linalg_|einsum|svd|qr|cholesky|inverse|stft).*")
"""Their result's strides do not follow those of an operand."""


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in aligned)


# What an op saves for backward. If one is missing from the first set, a suggested `.clone()` does
# not help and torch raises again. If one is missing from the second, it gets a needless `.clone()`.

SAVES_ITS_RESULT = _with_any_underscores("""
    exp exp2 expm1 sigmoid tanh tan relu softmax log_softmax sqrt rsqrt reciprocal norm linalg_norm
    linalg_vector_norm std prod cumprod logsumexp amax amin
""")
SAVES_NO_INPUT = _with_any_underscores("""
    add sub rsub neg sum mean cumsum cat stack clone copy setitem fill zero repeat flip roll pad
    tril triu exp exp2 expm1 sigmoid tanh tan relu softmax log_softmax sqrt rsqrt reciprocal
""")
SAVES_ONLY_A_SELECTION = _with_any_underscores("getitem masked_fill where cross_entropy")
"""They save an index, a mask or a target, and no argument that requires grad."""
SAVES_EACH_FOR_THE_OTHER = _with_any_underscores("mul matmul mm bmm dot linear einsum")
"""They save an operand only if another operand requires grad."""

# Leaving the graph, and leaving torch.

DETACHES = Names("detach_? data set_data")
COPIES_INTO_A_LEAF = Names("tensor new_tensor __deepcopy__")
EXPORTS = Names("numpy __array__ __dlpack__")
"""They hand a tensor's memory to another library."""
EXPORTS_TO_NUMPY = Names("numpy __array__")
IMPORTS = Names("as_tensor asarray from_numpy from_dlpack")
"""Their result may share memory with another library's array."""
COLLECTIVES = Names("(all_?reduce|all_gather|all_to_all|reduce_scatter).* reduce broadcast i?recv")
"""They bring in the values of other ranks."""
GIVES_A_FLOAT = Names("item __float__")
GIVES_PYTHON_VALUES = Names("item tolist")


def leaves_torch(name: str) -> bool:
    """The op returns a tensor's values as something other than a tensor."""
    return EXPORTS[name] or GIVES_A_FLOAT[name] or GIVES_PYTHON_VALUES[name]


# The arithmetic at the end of a loss.

SUMS = _with_any_underscores("[ri]?(add|sub) stack")
"""They put terms side by side. A `stack` of losses is summed or averaged next."""
SCALES = _with_any_underscores("[ri]?mul div i?truediv neg sum mean to float")
DISTANCE_LOSSES = _with_any_underscores("mse_loss l1_loss")
SHAPES_A_PENALTY = _with_any_underscores("""
    pow square abs sqrt norm linalg_norm linalg_vector_norm view reshape flatten squeeze cat
""")
"""With the three sets above, they are what turns a residual into a term of a loss."""

# Losses.

LOSSES = Names(r"\w+_loss (binary_)?cross_entropy(_with_logits)? kl_div")
PAIRS_ITS_OPERANDS = Names("""
    (mse|l1|smooth_l1|huber|gaussian_nll|poisson_nll|hinge_embedding|margin_ranking)_loss kl_div
    binary_cross_entropy(_with_logits)? dist
""")
"""These losses compare their operands element by element, and most broadcast them to do so."""
ADDS = _with_any_underscores("[ri]?(add|sub) subtract")
SUBTRACTS = _with_any_underscores("[ri]?sub subtract")
MULTIPLIES = _with_any_underscores("[ri]?(mul|div|truediv) multiply divide true_divide")
BROADCASTS = _with_any_underscores("""
    [ri]?(add|sub|mul|div|truediv) subtract multiply divide true_divide where masked_fill addcmul
    lerp xlogy min max minimum maximum broadcast_tensors
""")
"""With `PAIRS_ITS_OPERANDS`, these are the ops that combine values which belong to one sample."""
MAGNITUDES = _with_any_underscores("i?pow square abs cosh (linalg_(vector_)?)?norm")
CHOOSES = Names("where max maximum")
INVERTS = _with_any_underscores("r(true)?div reciprocal")
GIVES_A_MASK = _with_any_underscores("sign [lg][te] eq ne isnan (zeros|ones|full)_like")
ELEMENTWISE = _with_any_underscores("""
    neg i?pow square abs sqrt exp log log1p log2 cosh relu softplus (log_?)?sigmoid tanh nan_to_num
    (clamp|clip)(_min|_max)? r(true)?div reciprocal invert and or
""")
"""With `BROADCASTS` and `GIVES_A_MASK`, these ops of a loss treat each element alone."""
TOTALS = Names("(nan)?(sum|mean)")
REDUCES = Names("(nan)?(sum|mean) std var (linalg_(vector_)?)?norm")
CANNOT_MAKE_A_NAN = Names("(__[ri]?)?(add|sub|mul|neg|abs|relu|tanh|sigmoid|cat|stack|clone|to)_*")
"""Of finite values."""
HOLDS_NO_DATA = Names("(new_)?(zeros|ones|full)(_like)? fill_ linspace arange")
SELECTS = Names("""
    view(_as)? reshape(_as)? flatten unflatten ravel (un)?squeeze_? t m?T transpose permute movedim
    swapaxes narrow select __getitem__ index_select masked_select gather expand(_as)? repeat split
    chunk unbind detach data clone contiguous to type type_as float double half bfloat16 cpu cuda
""")
"""Each element of their result is an element of their first argument."""
REARRANGES = Names("cat concat stack flip roll tril triu")
"""Each element of their result is one of some argument's, or 0."""
NEEDS_LOGITS = Names("cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss")
NEEDS_LOG_PROBABILITIES = Names("nll_loss kl_div ctc_loss")
TAKES_TARGETS_FROM_0_TO_1 = Names("binary_cross_entropy_with_logits multilabel_soft_margin_loss")
TAKES_SIGNS_AS_TARGETS = Names("(cosine_embedding|hinge_embedding|margin_ranking|soft_margin)_loss")
"""Torch checks the targets of neither set."""
GIVES_PROBABILITIES = Names("(special_|gumbel_)?softmax special_expit (hard)?sigmoid_?")
GIVES_LOG_PROBABILITIES = Names("(special_)?log_softmax log_?sigmoid")
LAYERS = Names(r"(bi)?linear conv(_transpose)?\dd")
MATRIX_PRODUCTS = _with_any_underscores("matmul (b|sparse_|sp)?mm addmm")
KEEPS_THE_RANGE = Names(r"""
    mean amax dropout(\dd)? interpolate (adaptive_)?(avg|max)_pool\dd masked_fill_?
""")
ACTIVATIONS = Names("(leaky_)?relu_? gelu elu silu tanh (batch|layer)_norm")
RESCALES_ALONG_DIMS = Names("softmax normalize cosine_similarity (layer|batch|instance|group)_norm")
AVERAGES_OVER_SPACE = Names(r"adaptive_avg_pool\dd")
EXPONENTIATES = Names("exp_? (special_)?logsumexp")

# Values.

ADDS_IN_PLACE = Names("(_foreach_)?(add|sub|mul|addcdiv|addcmul)_ __i(add|sub|mul)__ data set_data")
"""An update made of only these keeps no part of it that the parameter's dtype cannot hold."""
PASSES_GRADIENTS_ON = Names(r"(BackwardHookFunction|_DDPSink|RegisterPostBackwardFunction)\.apply")
"""Torch's own Functions that only give a module's hooks, DDP or FSDP a place in the graph."""
ADDS_A_HOOK = Names("register_hook register_post_accumulate_grad_hook")
WATCHES_A_GRADIENT = Names("register_hook retain_grad BackwardHookFunction.apply")
NARROW_DTYPES = ("float16", "bfloat16")
TESTS_FINITENESS = Names("isnan isinf isfinite")
UNINITIALISED = Names("(new_)?empty.* resize.* set_")
"""Their result holds whatever was in the memory."""
RANDOM = Names(".*(rand|bernoulli|normal|uniform|dropout|multinomial|exponential|gumbel).*")
_RNNS = "(lstm|gru|rnn_tanh|rnn_relu)"
MAY_DRAW = Names(f"""
    .*(attention|rrelu|poisson|standard_gamma|dirichlet|binomial|cauchy|geometric|fractional).*
    {_RNNS}
""")
"""They too can take random numbers, if only for some arguments."""
RUNS_A_SEQUENCE = Names(_RNNS)
"""Unlike their cells, these have dropout between their layers."""
CONVERTS = Names("""
    to type type_as cuda cpu float double half bfloat16 view reshape flatten squeeze unsqueeze t
    contiguous clone
""")
"""They give the same values in another dtype, device, shape or memory."""
IGNORES_AUTOCAST = Names("(add|sub|mul|div)_*")
CHECKS_INDICES = Names("""
    (__getitem__|__setitem__|index|embedding|gather|scatter|take|put|one_hot|nll_loss).*
    (cross_entropy|multi_margin|multilabel_margin|max_unpool).*
""")
"""Their device kernels assert that each index is in range."""
LOOKS_UP_ROWS = Names("embedding(_bag)?")
TAKES_CLASS_LABELS = Names("cross_entropy nll_loss multi_margin_loss")
INDEXES_ALONG_A_DIM = Names("gather index_select (scatter(_add|_reduce)?|index_(add|copy))_?")
"""They take a `dim` and an `index`, and no index that is negative."""
INDEXES_ALL_ELEMENTS = Names("take put_?")
TAKES_PROBABILITIES = Names("binary_cross_entropy multinomial bernoulli")
CHECKS_VALUES = Names("binary_cross_entropy multinomial bernoulli _assert_async")
"""Their device kernels assert something of their floats, such as that each is a probability."""
TAKES_ONLY_A_SHAPE = Names(r"\w+_like new_(?!tensor)\w+")
"""They read no values of their first argument."""
GIVES_SPARSE_INDICES = Names("(_|crow_|col_|ccol_|row_)?indices")
"""Their result does not depend on a sparse tensor's values."""
TAKES_A_SHAPE_FROM_OTHER = Names("(type|view|reshape|expand)_as to")
"""They read the values of their first argument alone."""
KEEPS_ITS_INPUTS_APART = Names("broadcast_tensors meshgrid atleast_[123]d")
"""Each of their results has the values of one input alone."""
FLAT = Names("(round|floor|ceil|trunc|fix|sign|normal|bernoulli|poisson)_?")
"""Their derivative is zero wherever it exists."""
JOINS = Names("cat concat concatenate hstack vstack")
KEEPS_INFINITIES = Names("_*[ri]?(neg|mul|div|sub|truediv|true_divide|abs)_*")
"""They pass an infinite mask on, though perhaps with the other sign."""
HAS_A_LIMITED_DOMAIN = _with_any_underscores("""
    [ri]?(true)?div true_divide reciprocal r?sqrt log(2|10|1p)? exp acos asin atanh std var
    (linalg_)?(inv|inverse|solve|logdet) addcdiv foreach_((addc)?div|reciprocal|r?sqrt)
""")
"""These are the usual ways to make a NaN or an infinity of finite values."""
DIVIDES = _with_any_underscores("i?(true)?div true_divide foreach_div")
MAKES_SMALL_VALUES_LARGE = _with_any_underscores("""
    r(true)?div reciprocal rsqrt exp expm1 (linalg_)?(inv|inverse|pinv|solve)
""")
GROWS_WITH_ITS_OPERANDS = _with_any_underscores(r"""
    [ri]?(add|sub|mul|matmul) (bi)?linear conv(_transpose)?\dd b?mm addmm einsum embedding(_bag)?
    (mse|l1|smooth_l1|huber)_loss
""")
"""Given two tensors, they have no point near which their result or its derivative is large."""
INFINITE_ONLY_BY_OVERFLOW = Names("""
    (std|var)(_mean)? (nan)?mean hypot (linalg_(vector_)?)?norm cdist (linalg_)?det cross_entropy
    nll_loss
""")
NORMALISES = Names(".*(softmax|logsumexp|attention|cross_entropy).*")

LEADING_SCALARS = {
    **dict.fromkeys(("add", "sub"), ("alpha",)),
    **dict.fromkeys(("addcmul", "addcdiv"), ("value",)),
    **dict.fromkeys(("addmm", "addmv", "addr", "addbmm", "baddbmm", "sspaddmm"), ("beta", "alpha")),
}
"""Their deprecated overloads take these before the tensors, as in `w.add_(-rate, w.grad)`."""
_RNN_SETTINGS = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")
OF_AN_RNN = ("input", *_RNN_SETTINGS, "batch_first")
OF_A_PACKED_RNN = ("data", "batch_sizes", *_RNN_SETTINGS)
"""The names of its arguments."""

# Nodes.

SUM_NODES = Names(r"(Add|Sub|Stack)Backward\d")
SCALE_NODES = Names(r"(Mul|Div|Neg|Sum|Mean|ToCopy)Backward\d")
MOVE_NODES = Names(r"""
    (Add|Sub|Rsub|Neg|Sum|Mean|Clone|ToCopy|Alias|View|UnsafeView|ReshapeAlias|AsStrided)Backward.*
    (Expand|T|Transpose|Permute|Select|Slice|Squeeze|Unsqueeze|Cat|Stack|Unbind)Backward.*
    (Split|SplitWithSizes)Backward.*
""")
"""They only rearrange, add up or cast a gradient whose shape the engine has already checked."""
REFUSING_NODES = Names(r"""
    (Linalg(?!VectorNorm|Cross)|Cholesky|TriangularSolve|Lu|Ormqr|Geqrf|(Cudnn)?CtcLoss)\w*Backward\d
""")
"""They can raise for some values and not for others."""
WRAPS_A_NODE = Names(".*CopySlices")
"""It may run any other node, a custom one too."""
PICK_NODES = Names("(Select|Unbind|Index|Slice)Backward.*")
"""Their forward op took a part of a tensor."""
JOIN_NODES = Names("(Stack|Cat)Backward.* CopySlices.*")
"""Their forward op put several tensors into one."""
LIBRARY_OP_NODES = Names("GeneratedBackwardFor_.*")
"""They are of ops from `torch.library`."""
MAY_UNDERFLOW_NODES = Names(r"(ToCopy|Mean)Backward\d")
"""They cast or divide a gradient, so they give zeros only where its dtype is too narrow."""
PRODUCT_NODES = Names(r"""
    (Mul|Mm|Bmm|Mv|Dot|Addmm|Addmv|Baddbmm|Addcmul|Convolution|Linear|Trilinear)Backward\d
    \w*(Batch|Layer|Group|Rms)Norm\w*Backward\d
""")
"""They send nothing to one factor for as long as another is zero."""
SELECTION_NODES = Names(r"""
    (Where|Index\w*|Select|Slice|Gather|Take|Scatter\w*|Masked\w+|Embedding\w*)Backward.*
    (Max|Min|Amax|Amin|Topk|Sort|Kthvalue|Median)Backward.*
    (Tril|Triu|Diagonal|ConstantPadNd|Repeat|Copy|Fill|Zero)Backward.*
    .*(CopySlices|CopyBackwards) \w*MaxPool\w+ (Mkldnn|Cudnn|Miopen)Rnn.*
""")
"""They pass a gradient on to some elements only, and which ones is up to the data."""
RESHAPE_NODES = Names(r"(View|UnsafeView|ReshapeAlias|Squeeze|ToCopy)Backward\d")
CLAMP_NODES = Names(r"(Clamp(Min|Max)?|Hardtanh|Hardsigmoid|Threshold|Maximum|Minimum)Backward\d")
NORMALISING_NODES = Names(r".*(Softmax|Attention|(Layer|Group|Batch)Norm)\w*Backward\d")
TRAINING_ONLY_NODES = Names(r"((Cudnn|Miopen)BatchNormBackward|BatchNormWithUpdate)Backward\d")
"""They save running statistics, and are made only where those are not used."""
ROUNDING_NODES = Names(r"(Round|Floor|Ceil|Trunc|Sign|Sgn)Backward\d")
RECURRENT = Names(f"{_RNNS}(_cell)?")
"""They multiply a weight by a first hidden state, which is zero unless it is given."""
READS_ONLY_SIGNS = Names(r"(Relu|LeakyRelu)Backward\d (leaky_)?relu_?")
"""These are nodes, and the ops that make them."""

_READERS: tuple[tuple[Names, dict[str, tuple[int, ...]]], ...] = (
    (
        Names("(Mm|Bmm|Mv|Dot|Vdot|Mul|LinalgCross)Backward0"),
        {"self": (1,), "mat2": (0,), "vec": (0,), "tensor": (0,), "other": (0,)},
    ),
    (
        Names("(Addmm|Baddbmm|Addbmm|Addmv|Addr|Addcmul)Backward0"),
        dict.fromkeys(("mat1", "batch1", "mat", "vec1", "tensor1"), (2,))
        | dict.fromkeys(("mat2", "batch2", "vec", "vec2", "tensor2"), (1,)),
    ),
    (Names("TrilinearBackward0"), {"i1": (1, 2), "i2": (0, 2), "i3": (0, 1)}),
    (Names("LerpBackward1"), {"self": (2,), "end": (2,), "weight": (0, 1)}),
    (Names("EmbeddingBagBackward0"), {"weight": (1,), "per_sample_weights": (0,)}),
    (Names(r"GridSampler\dDBackward0"), {"input": (1,)}),
    (Names("(IndexAdd|IndexCopy|Put|Complex)Backward0"), {"source": (), "real": (), "imag": ()}),
    (Names("(Convolution|Linear)Backward0"), {"input": (1,), "weight": (0,)}),
    (Names("DivBackward0"), {"self": (1,)}),
    (
        Names(r"\w*(Batch|Layer|Group)Norm(Legit|WithUpdate|NoUpdate|LegitNoTraining)?Backward\d"),
        {"input": (0, 1), "weight": (0,), "bias": ()},
    ),
    (
        Names(r"""
            (Adaptive|Fractional)?(Avg|Max)Pool\dD(WithIndices)?Backward0
            (NllLoss(2D)?|Gather|Take|(Reflection|Replication)Pad\dD)Backward0
            (MaskedSelect|FftR2C|Cummax|Cummin)Backward0
        """),
        {"self": ()},
    ),
)


def bias_edge(node_name: str) -> int | None:
    """Of one of the `PRODUCT_NODES`, the edge to what it adds."""
    if node_name.startswith(("Add", "Baddbmm")):
        return 0
    return 2 if node_name.startswith(("Convolution", "Linear")) or "Norm" in node_name else None


@functools.cache
def saved_tensor_readers(node_name: str) -> dict[str, tuple[int, ...]]:
    """By saved name, the edges whose gradient reads its values. For any other name, all may."""
    return next((readers for names, readers in _READERS if names[node_name]), {})
