"""Moved."""

from shiftplug._models.tasks import *  # noqa: F403
from shiftplug._models.tasks import task_of_output

task_of_answer = task_of_output
