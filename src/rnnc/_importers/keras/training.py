"""What Keras's own `fit` does that a model's graph does not show, for fine-tuning."""

from rnnc._errors import UnsupportedError
from rnnc._importers.keras import custom
from rnnc._importers.keras.model import Layer
from rnnc._importers.weights import FineTuning

_RANDOM = ("Dropout", "Noise", "Random")
_RULES = ("_regularizer", "_constraint")


def note_training_rules(layer: Layer, tuning: FineTuning, is_trainable: bool = True) -> None:
    """A frozen layer freezes all its parts, whatever their own configs say."""
    is_trainable &= bool(getattr(layer.source, "trainable", layer.config.get("trainable", True)))
    trained = len(layer.weights) if is_trainable else 0
    if trained and layer.source is not None:  # single variables may be frozen; they are listed last
        trained = len(layer.source.trainable_weights)
    tuning.frozen.update(map(id, layer.weights[trained:]))
    if trained and custom.converter_for(layer) is not None:
        raise UnsupportedError(
            f"{layer.name}: its converter reads its weights as constants, so they would not train; set its "
            "`trainable` to False, or write it as an rnnc.nn.Model"
        )
    if (what := _only_in_training(layer, is_trainable)) is not None:
        tuning.note_train_mode(f"{layer.name}: it has {what}")
    for part in layer.parts:
        note_training_rules(part, tuning, is_trainable)


def _only_in_training(layer: Layer, is_trainable: bool) -> str | None:
    config = layer.config
    if any(word in layer.kind for word in _RANDOM) and config.get("rate", config.get("stddev", True)):
        return "dropout or noise"
    if config.get("dropout") or config.get("recurrent_dropout"):
        return "dropout"
    if layer.kind == "BatchNormalization" and is_trainable:  # a frozen one uses its stored statistics
        return "batch statistics"
    if layer.kind == "ActivityRegularization" or config.get("activity_regularizer"):
        return "an activity regulariser"
    rules = (key for key, value in config.items() if key.endswith(_RULES) and value and is_trainable)
    return next((f"a {key}" for key in rules), None)
