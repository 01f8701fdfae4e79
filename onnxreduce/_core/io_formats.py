"""The type and the memory layout of an engine's input or output, as trtexec spells them."""

from __future__ import annotations

from typing import NamedTuple


class IOType(NamedTuple):
    tensorrt: str
    numpy: str


TYPES = {
    "fp32": IOType("FLOAT", "float32"),
    "fp16": IOType("HALF", "float16"),
    "bf16": IOType("BF16", "bfloat16"),
    **{name: IOType(name.upper(), name) for name in ("int8", "uint8", "int32", "int64", "bool")},
}
LINEAR = "chw"
LAYOUTS = (LINEAR, "chw2", "chw4", "chw16", "chw32", "hwc", "hwc8", "hwc16")
LAYOUTS_3D = ("cdhw32", "dhwc", "dhwc8")


class IOFormat(NamedTuple):
    type: str
    """Empty for the model's own."""
    layouts: tuple[str, ...]
    """The builder chooses one of them."""

    @classmethod
    def of(cls, text: str) -> IOFormat:
        """From fp16:chw, fp16:chw+hwc8 or chw."""
        kind, _, layouts = text.rpartition(":")
        return cls(kind, tuple(layouts.split("+")))

    @property
    def is_known(self) -> bool:
        return self.type in ("", *TYPES) and {*LAYOUTS, *LAYOUTS_3D}.issuperset(self.layouts)

    @property
    def is_linear(self) -> bool:
        return self.layouts == (LINEAR,)

    @property
    def for_tensorrt(self) -> tuple[str, list[str]]:
        """The names of its `DataType` and of its `TensorFormat`s."""
        layouts = ["LINEAR" if each == LINEAR else each.upper() for each in self.layouts]
        return self.type and TYPES[self.type].tensorrt, layouts


def type_for(numpy_name: str) -> str | None:
    """What an engine makes of a tensor of this type."""
    names = {each.numpy: name for name, each in TYPES.items()} | {"float64": "fp32"}
    return names.get(numpy_name)
