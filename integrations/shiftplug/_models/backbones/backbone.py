"""Moved."""

import sys

from shiftplug._models import backbone
from shiftplug._models.backbone import *  # noqa: F403

sys.modules[__name__] = backbone
