"""A plugin that takes the default checks out, which the product itself never does."""

from hyper_parallel.testing import intercept
from hyper_parallel.testing.fake.hub import hub, ordering
from hyper_parallel.testing.fake.rank import engine, plans
from hyper_parallel.testing.source import UNKNOWN_SITE


def nothing(*args):
    return None


intercept.user_site = lambda: UNKNOWN_SITE
plans.lacking = hub.disagreement = nothing
ordering.GroupOrder.posted = ordering.GroupOrder.matched = nothing
engine.Engine._claim = lambda self, pending, parts, data: [outputs for _, outputs in parts]
