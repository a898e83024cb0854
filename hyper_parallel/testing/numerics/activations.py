"""Find the first module whose output or gradient differs from the reference's."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from hyper_parallel.testing.findings import Evidence, name_ranks
from hyper_parallel.testing.intercept import unobserved
from hyper_parallel.testing.numerics.comparison import Comparison, Verdict
from hyper_parallel.testing.numerics.divergence import divergence, exchange
from hyper_parallel.testing.numerics.naming import with_parents
from hyper_parallel.testing.numerics.precision import check_tolerances
from hyper_parallel.testing.numerics.recording import Place, Recording
from hyper_parallel.testing.source import user_site


@contextlib.contextmanager
def compare_activations(
    reference: Any, model: Any, *, rtol: float | None = None, atol: float | None = None
) -> Iterator[None]:
    """Run both models inside. On leaving, raise `Divergence` on every rank if they differed."""
    __tracebackhide__ = True
    check_tolerances(rtol=rtol, atol=atol)
    site = user_site()
    with Recording(reference) as wanted, Recording(model) as held:
        if not set(wanted.modules.values()).isdisjoint(held.modules.values()):
            raise ValueError("the reference and the model share modules: deepcopy one of them")
        wanted.start()
        held.start()
        yield
    with unobserved(), torch.no_grad():
        verdicts = exchange(list(Comparison(wanted, held, rtol, atol).verdicts()))
    if not any(verdicts.values()):
        raise ValueError(
            "compare_activations saw no module run in both models: call both inside the block, "
            "and give their modules the same names"
        )
    wrong = _wrong(verdicts)
    if not wrong:
        return
    first = min(wrong, key=lambda verdict: verdict[:5])
    complaints = {
        rank: v.complaint
        for rank, found in verdicts.items()
        for v in reversed(found)
        if v.complaint
        and (v.backward, v.place, v.parameter) == (first.backward, first.place, first.parameter)
    }
    right = [v for found in verdicts.values() for v in found if v.backward and v[:4] < first[:4]]
    culprit, subject = _blame(first, right)
    headline = f"{culprit}: on {name_ranks(complaints)}, {subject} {first.complaint}"
    evidence = (
        [Evidence(*row) for row in complaints.items()] if len(set(complaints.values())) > 1 else []
    )
    raise divergence(headline, evidence, site=site)


def _wrong(verdicts: dict[int, list[Verdict]]) -> list[Verdict]:
    """A row-parallel layer written by hand may yield terms, which differ between ranks."""
    terms: dict[Place, dict[int, float]] = defaultdict(dict)
    for rank, found in verdicts.items():
        for verdict in found:
            if verdict.term is not None:
                terms[verdict.place][rank] = verdict.term
    summed_later = {place for place, by_rank in terms.items() if len(set(by_rank.values())) > 1}
    everyones = (verdict for found in verdicts.values() for verdict in found)
    return [v for v in everyones if v.complaint and (v.term is None or v.place not in summed_later)]


def _blame(first: Verdict, right: list[Verdict]) -> tuple[str, str]:
    """A gradient went wrong after the last module that it reached intact."""
    name, path = first.place
    own = name or "the model"
    if not first.backward:
        return own, f"the output{path}"
    if first.parameter:
        return own, f"the gradient of its {first.parameter}"
    later = [v for v in right if v.place[0] not in with_parents(name)]
    if not later:
        return own, f"the gradient of the output{path}"
    # A parent gets the same gradient just after its last child, which is the more exact name.
    names = [v.place[0] for v in sorted(later)]
    last = next(n for n in reversed(names) if not any(o.startswith(f"{n}.") for o in names))
    return last, f"the gradient is right at its output, but at the output{path} of {own} it"
