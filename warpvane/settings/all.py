"""All settings: the common ones, and those of detection."""

from collections.abc import Mapping
from pathlib import Path

from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.settings.common import CommonSettings
from warpvane.settings.layers import KeyPath, load


class Settings(CommonSettings, frozen=True):
    detection: DetectionSettings = DetectionSettings()


def load_settings(file: Path | None, environ: Mapping[str, str], flags: Mapping[KeyPath, object]) -> Settings:
    return load(Settings, file, environ, flags)
