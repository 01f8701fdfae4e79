"""Unmodified timm and transformers architectures with their initial weights. Needs PyTorch."""

import io
import tempfile
import warnings

import onnx

from benchmarks.networks import Network


def timm_network(name, batch=1, half=False, dynamic=False, opset=17):
    import timm
    import torch

    torch.manual_seed(0)
    module = timm.create_model(name).eval()
    image = torch.randn(batch, *module.default_cfg["input_size"])
    return _export(module, {"x": image}, {0: "batch"} if dynamic else None, half, opset)


def transformers_network(name, batch=1, half=False, dynamic=False, layers=4):
    import torch
    import transformers

    class HiddenStates(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids):
            return self.inner(input_ids=input_ids).last_hidden_state

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=layers, use_cache=False)
    module = transformers.AutoModel.from_config(config, attn_implementation="eager")
    ids = torch.randint(5, 1000, (batch, 32))
    axes = {0: "batch", 1: "sequence"} if dynamic else None
    return _export(HiddenStates(module).eval(), {"input_ids": ids}, axes, half)


def segformer_network(batch=2):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, pixel_values):
            return self.inner(pixel_values=pixel_values).logits

    torch.manual_seed(0)
    config = transformers.SegformerConfig(attn_implementation="eager")
    module = Logits(transformers.SegformerForSemanticSegmentation(config)).eval()
    return _export(module, {"pixel_values": torch.randn(batch, 3, 224, 224)}, None, False)


def quantized(net, operators=("Conv", "Add"), reduce_range=False, **more):
    """With Q/DQ around these operators, by ONNX Runtime's quantiser, as TensorRT takes them."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter([net.inputs])

        def get_next(self):
            return next(self.samples, None)

    options = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}
    with tempfile.TemporaryDirectory() as folder:
        path, _ = net.save(folder)
        quantization.quantize_static(
            path,
            result := path.with_name("quantized.onnx"),
            Reader(),
            per_channel=True,
            reduce_range=reduce_range,
            op_types_to_quantize=list(operators),
            extra_options=options | more,
        )
        return Network(onnx.load(result), net.inputs)


def _export(module, inputs, dynamic_axes, half, opset=17):
    import torch

    if half:
        module = module.half()
        inputs = {k: v.half() if v.is_floating_point() else v for k, v in inputs.items()}
    # Tracing FP16 convolutions on a CPU takes minutes.
    device = "cuda" if half and torch.cuda.is_available() else "cpu"
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.to(device),
            tuple(value.to(device) for value in inputs.values()),
            file,
            input_names=list(inputs),
            dynamic_axes=dynamic_axes and dict.fromkeys(inputs, dynamic_axes),
            opset_version=opset,
            dynamo=False,
        )
    feeds = {name: value.numpy() for name, value in inputs.items()}
    return Network(onnx.load_from_string(file.getvalue()), feeds)
