"""Images and text are two tasks. Each prepares its shards, makes batches, decodes samples and scores them."""

from dit.models.config import ModelConfig
from pipeline.settings.recipe import Recipe
from pipeline.tasks.base import Task
from pipeline.tasks.images.task import Images
from pipeline.tasks.text.task import Text

_TASKS: dict[str, Task] = {"images": Images(), "text": Text()}


def task_of(owner: Recipe | ModelConfig) -> Task:
    return _TASKS[owner.task]
