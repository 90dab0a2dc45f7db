"""Recorders observe the pipeline and build an input's rows, history, layers and previews."""

from speckle_runner.runner.recording.factory import create_recorder
from speckle_runner.runner.recording.recorder import Recorder
from speckle_runner.runner.recording.store import ArtifactStore, DirectoryStore, MemoryStore

__all__ = ["ArtifactStore", "DirectoryStore", "MemoryStore", "Recorder", "create_recorder"]
