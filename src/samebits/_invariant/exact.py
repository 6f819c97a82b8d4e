"""torch functions that need no replacement, by name without outer underscores.

Anything that is neither here nor replaced is reported, so a missing name costs a warning and never
a silent difference.
"""

# These create, move, select or compare values, and round none.
_MOVES = """
    get set getitem setitem iter len repr format bool int float index deepcopy item tolist
    tensor as_tensor asarray scalar_tensor from_numpy arange eye empty empty_like zeros zeros_like
    ones ones_like full full_like new new_empty new_zeros new_ones new_full new_tensor zero fill
    to type type_as half bfloat16 double cpu cuda pin_memory clone copy detach contiguous
    requires_grad view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand
    expand_as broadcast_to broadcast_tensors as_strided transpose t permute movedim moveaxis
    swapaxes swapdims narrow select unbind chunk split split_with_sizes tensor_split unfold cat
    concat concatenate stack hstack vstack repeat repeat_interleave tile roll flip pad tril triu
    diag diagonal diag_embed meshgrid where masked_fill masked_select masked_scatter gather
    take_along_dim index_select index_copy index_fill embedding view_as_real view_as_complex
    complex real imag max min amax amin aminmax maximum minimum clamp clamp_min clamp_max clip
    relu relu6 hardtanh abs neg negative pos sign copysign floor ceil round trunc nan_to_num
"""

# IEEE 754 fixes each result, so vector and scalar code agree.
_ARITHMETIC = """
    truediv itruediv rtruediv rdiv div divide true_divide reciprocal square
    outer floordiv floor_divide mod remainder fmod iadd radd isub rsub leaky_relu
"""

# These keep autograd's books, or pick and add up a loss, which no logit depends on.
_TRAINING = "backward register_hook retain_grad record_stream assert_async nll_loss"

EXACT = frozenset((_MOVES + _ARITHMETIC + _TRAINING).split())
