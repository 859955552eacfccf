"""The recurrent operators of models that were saved on a GPU."""

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.operators import choice
from rnnc._importers.packed import GATES, PackedLayers
from rnnc._importers.tensorflow.registry import operator
from rnnc._ir import dims
from rnnc._library import recurrent
from rnnc._trace import Tensor

_RESULTS = "output output_h output_c reserve_space host_reserved"
_LAYOUT = "rnn_mode input_mode direction dropout seed seed2 num_params"


@operator("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3", results=_RESULTS, inert="seed seed2")
def cudnn_rnn(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    flat: Tensor,
    lengths: Tensor | None = None,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    dropout: float = 0.0,
    num_proj: int = 0,
    is_training: bool = True,
    time_major: bool = True,
) -> list[Tensor]:
    """Without `time_major` the states' shapes have the batch first, but cuDNN reads the same memory."""
    is_lstm = choice("rnn_mode", rnn_mode, *GATES) == "lstm"
    directions = (
        2 if choice("direction", direction, "unidirectional", "bidirectional") == "bidirectional" else 1
    )
    x = t.with_shape(x if time_major else t.moveaxis(x, 0, 1), [None] * 3, "it takes a batch of sequences")
    count = t.fix(h.shape[0 if time_major else 1], "it is the number of layers")
    given = [h, c] if is_lstm else [h]
    states = [t.reshape(state, [count, x.shape[1], state.shape[2]]) for state in given]
    hidden = t.fix(states[-1].shape[2], "it is the width of the cells")
    if input_mode != "auto_select" or dims.equal(x.shape[2], hidden) is not False:
        choice("input_mode", input_mode, "linear_input")
    if dropout and is_training and count > directions:
        raise UnsupportedError("it drops values between its layers at random; save the model for inference")
    is_whole = lengths is None or sizes.is_all(lengths, x.shape[0])
    mask = None if lengths is None or is_whole else recurrent.length_mask(lengths, x.shape[0], shortest=1)
    layers = PackedLayers(rnn_mode, count // directions, directions, hidden, num_proj if is_lstm else 0)
    x, *finals = layers.run(x, flat, states, mask)
    last = [t.reshape(final, state.shape) for final, state in zip(finals, given)]
    return [x if time_major else t.moveaxis(x, 0, 1), *last]


@operator(
    "CudnnRNNCanonicalToParams",
    "CudnnRNNCanonicalToParamsV2",
    inert=f"{_LAYOUT} num_params_weights num_params_biases num_proj",
)
def to_flat(layers: Tensor, hidden: Tensor, inputs: Tensor, *parts: Tensor) -> Tensor:
    """Checkpoints keep each gate apart, and restore them through this. They come in the flat order."""
    return t.concatenate([t.reshape(x, [-1]) for x in parts])
