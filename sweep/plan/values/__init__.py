"""What planning produces. Everything after planning works from these frozen values."""

from sweep.plan.values.eval import *  # noqa: F403
from sweep.plan.values.ids import *  # noqa: F403
from sweep.plan.values.load import *  # noqa: F403
from sweep.plan.values.point import *  # noqa: F403
from sweep.plan.values.server import *  # noqa: F403
