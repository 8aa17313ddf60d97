"""A model that computes in float16, by ONNX Runtime's own converter."""

import warnings

import onnx

from headrace.errors import ModelError
from headrace.models.onnx.load import Source


def in_fp16(source: Source) -> tuple[Source, onnx.ModelProto]:
    """Its inputs and outputs keep their types."""
    from onnxruntime.transformers.float16 import convert_float_to_float16  # it adds to sys.path, so only on request

    try:
        content = source.content
        whole = onnx.load_model_from_string(content) if isinstance(content, bytes) else onnx.load(content, "protobuf")
        with warnings.catch_warnings(action="ignore"):
            proto = convert_float_to_float16(whole, keep_io_types=True)
        return Source(proto.SerializeToString(), source.label), proto
    except Exception as error:  # the converter's exceptions share no base class
        raise ModelError(f"cannot convert {source.label} to float16: {error}; drop options['fp16']") from error
