from .batch import Batch as Batch
from .batch import group_by_size as group_by_size
from .collection import Episodes as Episodes
from .collection import Task as Task
from .collection import Tasks as Tasks
from .scaling import Scaling as Scaling
from .schema import Schema as Schema
