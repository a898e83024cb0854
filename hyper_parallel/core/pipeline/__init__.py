"""Pipeline parallelism: stages, seven schedules, and the tools to write and check another."""

from hyper_parallel.core.pipeline import planners
from hyper_parallel.core.pipeline.actions import Action, Kind, Plan, ScheduleError
from hyper_parallel.core.pipeline.draw import to_svg, to_text
from hyper_parallel.core.pipeline.layers import label_layers, tie_weight
from hyper_parallel.core.pipeline.schedule import (
    PipelineSchedule,
    Schedule1F1B,
    ScheduleDualPipeV,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleLoopedBFS,
    ScheduleZBVZeroBubble,
)
from hyper_parallel.core.pipeline.simulator import Timeline, simulate
from hyper_parallel.core.pipeline.split import split_layers
from hyper_parallel.core.pipeline.stage import PipelineStage
from hyper_parallel.core.pipeline.tied_state import under_every_name
from hyper_parallel.core.pipeline.verifier import verify

__all__ = [
    "Action",
    "Kind",
    "PipelineSchedule",
    "PipelineStage",
    "Plan",
    "Schedule1F1B",
    "ScheduleDualPipeV",
    "ScheduleError",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "Timeline",
    "label_layers",
    "planners",
    "simulate",
    "split_layers",
    "tie_weight",
    "to_svg",
    "to_text",
    "under_every_name",
    "verify",
]
