"""scikit-build-core, plus NVIDIA's cuSPARSE wheel when the CUDA module is going to be built."""

import os
import shutil

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _cusparse_wheel():
    # Some toolkits ship nvcc without cuSPARSE. CMake prefers the toolkit's own copy.
    wanted = os.environ.get("NDSPARSE_CUDA", "AUTO").upper() != "OFF"
    has_nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc")
    return ["nvidia-cusparse>=12.6.2"] if wanted and has_nvcc else []


def get_requires_for_build_wheel(config_settings=None):
    return build.get_requires_for_build_wheel(config_settings) + _cusparse_wheel()


def get_requires_for_build_editable(config_settings=None):
    return build.get_requires_for_build_editable(config_settings) + _cusparse_wheel()
