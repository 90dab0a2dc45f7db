"""Destinations for a recorder's artifacts: an output directory, or memory."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, override

import numpy as np
import pandas as pd

from speckle_runner.io.arrays.files import write_npy
from speckle_runner.io.arrays.images import write_preview
from speckle_runner.io.arrays.source import ArrayLayout, ArraySink, open_npy_sink
from speckle_runner.io.output.schema import Columns
from speckle_runner.io.source import Sink
from speckle_runner.report.tables import write_csv
from speckle_runner.runner.recording.previews import Previews, write_grey_preview


class ArtifactStore(Protocol):
    """Stores the artifacts of one input. Returned paths are relative to the output directory."""

    name: str

    def open_layer_sink(self, name: str, layout: ArrayLayout) -> Sink:
        """Return the sink of the layer `name`."""

    def write_array(self, name: str, values: np.ndarray) -> None:
        """Store a complete array beside the layers."""

    def write_iterate(self, iteration: int, values: np.ndarray) -> None:
        """Store the estimate of one iteration."""

    def write_previews(self, previews: Previews, is_colour: bool = False) -> dict[str, str]:
        """Store previews, of shape (height, width, 3) if `is_colour`, and return their paths."""

    def write_band_table(self, rows: list[Columns]) -> str:
        """Store a table with one row per band, and return its path."""


@dataclass
class DirectoryStore(ArtifactStore):
    """Writes files. Those of the layers appear when `exit_stack` closes without an exception."""

    name: str
    output_directory: Path
    exit_stack: ExitStack
    has_previews: bool = True
    layer_paths: list[Path] = field(default_factory=list)

    @override
    def open_layer_sink(self, name: str, layout: ArrayLayout) -> Sink:
        self.layer_paths.append(self.output_directory / name / f"{self.name}.npy")
        return self.exit_stack.enter_context(open_npy_sink(self.layer_paths[-1], layout))

    @override
    def write_array(self, name: str, values: np.ndarray) -> None:
        self.layer_paths.append(self.output_directory / name / f"{self.name}.npy")
        write_npy(self.layer_paths[-1], values)

    @override
    def write_iterate(self, iteration: int, values: np.ndarray) -> None:
        write_npy(self.output_directory / "iterates" / f"{self.name}_t{iteration}.npy", values)

    @override
    def write_previews(self, previews: Previews, is_colour: bool = False) -> dict[str, str]:
        if not self.has_previews:
            return {}
        paths = {label: f"images/{self.name}_{label}.png" for label in previews}
        for label, path in paths.items():
            if is_colour:
                write_preview(self.output_directory / path, previews[label])
            else:
                write_grey_preview(self.output_directory / path, previews, label)
        return paths

    @override
    def write_band_table(self, rows: list[Columns]) -> str:
        path = f"bands/{self.name}.csv"
        write_csv(self.output_directory / path, pd.DataFrame(rows))
        return path


@dataclass
class MemoryStore(ArtifactStore):
    """Keeps layers and iterates for the Python API, and discards previews and band tables."""

    name: str = "array"
    layers: dict[str, np.ndarray] = field(default_factory=dict)
    iterates: dict[int, np.ndarray] = field(default_factory=dict)

    @override
    def open_layer_sink(self, name: str, layout: ArrayLayout) -> Sink:
        self.layers[name] = values = np.empty(layout.shape, np.float32)
        return ArraySink(layout, lambda: values)

    @override
    def write_array(self, name: str, values: np.ndarray) -> None:
        self.layers[name] = values

    @override
    def write_iterate(self, iteration: int, values: np.ndarray) -> None:
        self.iterates[iteration] = values

    @override
    def write_previews(self, previews: Previews, is_colour: bool = False) -> dict[str, str]:
        return {}

    @override
    def write_band_table(self, rows: list[Columns]) -> str:
        return ""
