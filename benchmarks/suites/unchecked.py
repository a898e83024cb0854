"""A plugin that takes the default checks out, which the product itself never does."""

from hyper_parallel.testing import intercept
from hyper_parallel.testing.fake.hub import hub, ordering
from hyper_parallel.testing.fake.rank import handover, plans
from hyper_parallel.testing.source import UNKNOWN_SITE


def nothing(*args):
    return None


intercept.user_site = lambda: UNKNOWN_SITE
plans.lacking = hub.disagreement = nothing
ordering.GroupOrder.posted = ordering.GroupOrder.matched = nothing
handover.Handover.take = lambda self, pending, parts, *_: [outputs for _, outputs in parts]
