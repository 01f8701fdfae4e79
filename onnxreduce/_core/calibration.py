"""TensorRT's INT8 calibration cache: a header, then a line with the scale of each tensor."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from onnxreduce._core.errors import InputError

_HEADER = re.compile(r"TRT-\d+-(EntropyCalibration2?|MinMaxCalibration)")
_ENTRY = re.compile(r"(.+): *([0-9a-fA-F]{1,8})")


@dataclass(frozen=True)
class Calibration:
    """The scales of a cache, as far as they apply to one model."""

    header: str
    scales: Mapping[str, float]
    """Of the model's own tensors."""
    inner: Mapping[str, float] = field(default_factory=dict)
    """Of those that the parser adds. It numbers them, so in a cut the names mean other tensors."""

    @classmethod
    def read(cls, path: str, names: Set[str]) -> Calibration:
        """`names` are those in the model."""
        try:
            text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise InputError(f"The calibration cache {path}: {error.strerror}.") from error
        header, *lines = [line.rstrip() for line in text.strip().split("\n")]
        entries = [_ENTRY.fullmatch(line) for line in lines if line]
        if not _HEADER.fullmatch(header) or not all(entries):
            raise InputError(
                f"{path} is not the cache of TensorRT's entropy or min-max calibrator, which "
                "starts like TRT-8601-EntropyCalibration2 and has one NAME: HEX on each line."
            )
        pairs = (each.groups() for each in entries if each)
        scales = {name: struct.unpack(">f", bytes.fromhex(e.zfill(8)))[0] for name, e in pairs}
        if names.isdisjoint(scales):
            raise InputError(f"{path} names no tensor of this model. Calibrate this model.")
        own = {name: scale for name, scale in scales.items() if name in names}
        return cls(header, own, {name: scales[name] for name in scales if name not in own})

    @classmethod
    def made_up(cls, version: str, limits: Mapping[str, float]) -> Calibration:
        """For this release of TensorRT, from the largest magnitude that each tensor may have."""
        major, minor, patch = map(int, version.split(".")[:3])
        number = major * (1000 if major < 10 else 10000) + minor * 100 + patch
        scales = {name: limit / 127 for name, limit in limits.items()}
        return cls(f"TRT-{number}-EntropyCalibration2", scales)

    def within(self, names: Set[str]) -> Calibration:
        kept = {name: scale for name, scale in self.scales.items() if name in names}
        return self if len(kept) == len(self.scales) else Calibration(self.header, kept)

    @property
    def text(self) -> str:
        entries = {**self.scales, **self.inner}.items()
        lines = (f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in entries)
        return "\n".join([self.header, *lines, ""])
