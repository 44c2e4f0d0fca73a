"""Spreads a model over a mesh: plans and their styles, microbatches and pipelines."""

from toolkit.core.local_sums import no_sync
from toolkit.parallel.pipeline import Pipeline
from toolkit.parallel.presets import preset
from toolkit.parallel.schedules import Action, Schedule, schedule
from toolkit.parallel.stages import Stage, Stages
from toolkit.parallel.styles import (
    Batch,
    Colwise,
    Expert,
    FullyShard,
    Place,
    Ring,
    Rowwise,
    Sequence,
    Ulysses,
    Vocabulary,
)

__all__ = [
    "Action",
    "Batch",
    "Colwise",
    "Expert",
    "FullyShard",
    "Pipeline",
    "Place",
    "Ring",
    "Rowwise",
    "Schedule",
    "Sequence",
    "Stage",
    "Stages",
    "Ulysses",
    "Vocabulary",
    "no_sync",
    "preset",
    "schedule",
]


def __dir__() -> list[str]:
    return __all__
