"""Which files a model is made of."""

import glob
from pathlib import Path

from rnnc._importers.formats import Format, detect

# What Keras and TensorFlow put into a model's folder.
_KERAS = ("metadata.json", "config.json", "model.weights.h5", "assets/**/*")
_SAVED_MODEL = (
    *("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb"),
    *("variables/**/*", "assets/**/*", "assets.extra/**/*"),
)


def model_files(path: Path) -> list[Path]:
    """`path` and the files that belong with it, including those that an import may have no need to read."""
    match detect(path):
        case Format.ONNX:
            from rnnc._importers.onnx.external import data_files
            from rnnc._importers.onnx.model import parsed

            return [path, *data_files(parsed(path), path)]
        case Format.MXNET:
            from rnnc._importers.mxnet.checkpoint import checkpoint_files

            return [file for file in checkpoint_files(path) if file is not None]
        case Format.KERAS if path.is_dir():
            return _matches(path, *_KERAS)
        case Format.TENSORFLOW if path.is_dir():
            return _matches(path, *_SAVED_MODEL)
        case Format.TENSORFLOW:
            prefix = glob.escape(path.stem)
            return [path, *_matches(path.parent, *_SAVED_MODEL, f"{prefix}.index", f"{prefix}.data-*")]
    return [path]


def _matches(folder: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]
