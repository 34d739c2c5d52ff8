"""Export of an encoder for use without this package, as safetensors or as ONNX."""

import copy
import inspect
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.errors import UserError
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.networks import NETWORKS
from cdssl_plugin.models.projection import PROJECTION_NAME
from cdssl_plugin.utils.device import set_cudnn_flags
from cdssl_plugin.utils.io import atomic_write, write_text

EXPORT_FILENAMES = ("model.safetensors", "config.json", "load.py")
VALUE_SCALE_KEYS = ("value_range", "pixel_statistics", "round_to_8_bit")
"""The fields of `Preprocessing` that config.json holds outside of timm's `pretrained_cfg`."""
ONNX_OPSET_VERSION = 18

_MAX_ONNX_RELATIVE_ERROR = 1e-3

_LOAD_TEMPLATE = """\
import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

{model_code}
model.load_state_dict(load_file({path_expression}))
model.eval()
{transform_code}"""

_TIMM_TRANSFORM_TEMPLATE = """\
transform = timm.data.create_transform(
    input_size={input_size}, interpolation={interpolation!r},
    crop_pct={crop_pct}, crop_mode={crop_mode!r},
    mean={mean}, std={std},
)
# embedding = model(transform(image.convert({mode!r}))[None])
"""

_ARRAY_TRANSFORM_TEMPLATE = """
{preprocess_code}

def transform(image):
    mean = torch.tensor({mean}).view(-1, 1, 1)
    std = torch.tensor({std}).view(-1, 1, 1)
    return (torch.from_numpy(preprocess(image)) - mean) / std


# embedding = model(transform(array)[None])
"""

_ONNX_LOAD_TEMPLATE = """\
import numpy as np
import onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession({path!r})

{preprocess_code}

def embed(images):
    pixels = np.stack([preprocess(image) for image in images])
    return session.run(None, {{"pixels": pixels}})[0]


# embeddings = embed([Image.open("image.png")])
"""

# `Preprocessing` in NumPy and Pillow alone.
_PREPROCESS_TEMPLATE = '''
def preprocess(image):
    """Convert an upright Pillow image or HWC array to CHW float32 values in [0, 1]."""
    if isinstance(image, Image.Image) and image.mode[0] not in "IF":
        image = image.convert({mode!r})
    array = np.atleast_3d(np.asarray(image))
    if array.dtype != np.uint8:
        low, high = {value_range}
        array = 255 * np.nan_to_num((array.astype(np.float64) - low) / (high - low)).clip(0, 1)
    array = {dtype_expression}
    height, width = array.shape[:2]
    height, width = {shape_expression}
    margins = ({size} - width, {size} - height)
    left, top = (margin // 2 if margin > 0 else round(margin / 2) for margin in margins)
    channels = np.broadcast_to(array.transpose(2, 0, 1), ({channels}, *array.shape[:2]))
    outputs = []
    for channel, padding in zip(channels, {padding_values}):
        resized = Image.fromarray(channel).resize((width, height), Image.Resampling.{resampling})
        output = Image.new(resized.mode, ({size}, {size}), padding)
        output.paste(resized, (left, top))
        outputs.append(np.asarray(output, np.float32))
    return np.stack(outputs).clip(0, 255) / 255
'''

_SHAPE_EXPRESSIONS = {
    "center": "(int({edge} * n / min(height, width)) for n in (height, width))",
    "squash": "{edge}, {edge}",
    "border": "(max(1, round(n / (max(height, width) / {edge}))) for n in (height, width))",
}


def _get_data_config(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return `preprocessing` under the keys of timm's `pretrained_cfg`."""
    return {
        "input_size": [preprocessing.channels, preprocessing.size, preprocessing.size],
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_pct,
        "crop_mode": preprocessing.crop_mode,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
    }


def _get_pillow_mode(preprocessing: Preprocessing) -> str:
    return "L" if preprocessing.channels == 1 else "RGB"


def _format_model_code(encoder: Encoder) -> str:
    """Return Python code that builds the backbone as `model`."""
    spec = encoder.spec
    if spec.is_custom:
        raise UserError("a custom module can be exported only as ONNX: end output in .onnx")
    if spec.name in NETWORKS:
        network_class = NETWORKS[spec.name]
        source = inspect.getsource(network_class)
        return f"\n{source}\n\nmodel = {network_class.__name__}(**{spec.kwargs!r})"
    code = f"model = timm.create_model({spec.name!r}, num_classes=0, **{spec.kwargs!r})"
    if spec.small_stem:
        code += f"\nmodel.conv1 = nn.{encoder.backbone.conv1}\nmodel.maxpool = nn.Identity()"
    return code


def _format_projection_code(encoder: Encoder) -> str:
    """Return Python code that appends the teacher's projection to `model`, if there is one."""
    if not encoder.spec.projection_shape:
        return ""
    code = f"\nmodel.{PROJECTION_NAME} = nn.Linear(*{encoder.spec.projection_shape})"
    if isinstance(encoder.backbone, torch.nn.Sequential):
        return code
    return f"{code}\nmodel.register_forward_hook(lambda m, _, x: m.{PROJECTION_NAME}(x))"


def _format_preprocess_code(preprocessing: Preprocessing) -> str:
    """Return Python code that defines `preprocess`, the equivalent of `Encoder.transform`."""
    edge = int(preprocessing.size / preprocessing.crop_pct)
    return _PREPROCESS_TEMPLATE.format(
        mode=_get_pillow_mode(preprocessing),
        value_range=preprocessing.value_range or (0, 1),
        dtype_expression=(
            "array.round().astype(np.uint8)"
            if preprocessing.is_8_bit
            else "array.astype(np.float32)"
        ),
        shape_expression=_SHAPE_EXPRESSIONS[preprocessing.crop_mode].format(edge=edge),
        size=preprocessing.size,
        channels=preprocessing.channels,
        padding_values=preprocessing.padding_values,
        resampling=preprocessing.interpolation.upper(),
    )


def _format_transform_code(preprocessing: Preprocessing) -> str:
    """Return Python code that defines `transform`, from an image to the backbone's input."""
    data_config = _get_data_config(preprocessing)
    if preprocessing.value_range is None and preprocessing.channels in (1, 3):
        return _TIMM_TRANSFORM_TEMPLATE.format(**data_config, mode=_get_pillow_mode(preprocessing))
    preprocess_code = _format_preprocess_code(preprocessing)
    return _ARRAY_TRANSFORM_TEMPLATE.format(**data_config, preprocess_code=preprocess_code)


def _format_load_code(encoder: Encoder, path_expression: str) -> str:
    return _LOAD_TEMPLATE.format(
        model_code=_format_model_code(encoder) + _format_projection_code(encoder),
        path_expression=path_expression,
        transform_code=_format_transform_code(encoder.preprocessing),
    )


def _build_export_config(encoder: Encoder) -> dict[str, Any]:
    """Return the contents of config.json, in the layout that timm's `local-dir:` reads."""
    preprocessing = encoder.preprocessing
    # timm needs these layer names to add a classifier, and to adapt an RGB stem.
    layer_keys = ("classifier", "first_conv") if preprocessing.channels == 3 else ("classifier",)
    pretrained_cfg = getattr(encoder.backbone, "pretrained_cfg", {})
    layer_names = {key: pretrained_cfg[key] for key in layer_keys if key in pretrained_cfg}
    return {
        "architecture": encoder.spec.name.partition(".")[0],
        "num_classes": 0,
        "num_features": encoder.backbone.num_features,
        "model_args": encoder.spec.kwargs,
        "small_stem": encoder.spec.small_stem,
        "projection_shape": encoder.spec.projection_shape,
        **{key: value for key, value in preprocessing.to_dict().items() if key in VALUE_SCALE_KEYS},
        "pretrained_cfg": {**_get_data_config(preprocessing), **layer_names, "num_classes": 0},
    }


def export_safetensors(encoder: Encoder, output_directory: Path) -> str:
    """Write `EXPORT_FILENAMES` to `output_directory`, and return Python code that loads them."""
    weights_path, config_path, script_path = (output_directory / name for name in EXPORT_FILENAMES)
    script = _format_load_code(encoder, f"str(Path(__file__).with_name({weights_path.name!r}))")
    state_dict = {key: value.contiguous() for key, value in encoder.backbone.state_dict().items()}
    with atomic_write(weights_path) as file:
        file.write(save(state_dict))
    write_text(config_path, json.dumps(_build_export_config(encoder), indent=1) + "\n")
    write_text(script_path, f"from pathlib import Path\n\n{script}")
    return _format_load_code(encoder, repr(str(weights_path)))


def _clear_debug_metadata(message: Any) -> None:
    """Clear the stack traces, which contain local paths, in an ONNX message and its children."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _clear_debug_metadata(child)


def export_onnx(encoder: Encoder, path: Path) -> str:
    """Write `Encoder.forward` to `path`, and return Python code that embeds images with it.

    The batch size is dynamic. The file is written only if onnxruntime reproduces torch's output.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise UserError("ONNX export requires: pip install onnxruntime onnxscript") from None
    preprocessing = encoder.preprocessing
    model = Encoder(copy.deepcopy(encoder.backbone).cpu(), encoder.spec)
    data_config = _get_data_config(preprocessing)
    pixels = torch.rand(3, *data_config["input_size"], generator=torch.Generator())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # torch.export reads `cudnn.allow_tf32`, which raises if the caller has set `fp32_precision`.
    with set_cudnn_flags(allow_tf32=True):
        program = torch.onnx.export(
            model,
            (pixels[:2],),
            input_names=["pixels"],
            output_names=["embeddings"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            opset_version=ONNX_OPSET_VERSION,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    _clear_debug_metadata(proto)
    metadata = {**data_config, "value_range": preprocessing.value_range}
    del metadata["mean"], metadata["std"]  # the graph applies them
    proto.metadata_props.add(key="preprocessing", value=json.dumps(metadata))
    content = proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    actual = session.run(None, {"pixels": pixels.numpy()})[0]
    expected = model(pixels).detach().numpy()
    error = np.linalg.norm(actual - expected)
    if not error <= _MAX_ONNX_RELATIVE_ERROR * np.linalg.norm(expected):
        raise UserError(
            f"onnxruntime's embeddings for {encoder.spec.name} differ from torch's by {error:g}, "
            f"so {path} was not written"
        )
    with atomic_write(path) as file:
        file.write(content)
    preprocess_code = _format_preprocess_code(preprocessing)
    return _ONNX_LOAD_TEMPLATE.format(path=str(path), preprocess_code=preprocess_code)
