"""The built-in sharding rules. Importing a module registers its rules."""

from . import batch_norm as batch_norm
from . import indexing as indexing
from . import losses as losses
from . import matmul as matmul
from . import neural as neural
from . import pointwise as pointwise
from . import random as random
from . import reduction as reduction
from . import statistics as statistics
from . import views as views
